"""Which records and which learning rate each step gets: a function of the settings and the step alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tunefork._config import ADAPTERS, TrainSettings


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1."""

    settings: TrainSettings
    records: int

    @property
    def steps_per_epoch(self) -> int:
        return self._batches_per_epoch * self.settings.steps_per_batch

    @property
    def _batches_per_epoch(self) -> int:
        return math.ceil(self.records / self.settings.batch_size)

    @property
    def steps(self) -> int:
        # Rounded first, since 1.1 * 10 is a little over 11.
        return self.settings.steps or max(1, math.ceil(round(self.settings.epochs * self.steps_per_epoch, 9)))

    @property
    def warmup(self) -> int:
        if (given := self.settings.warmup) is None:
            return self.steps * 3 // 100
        return math.ceil(round(given * self.steps, 9)) if given < 1 else int(given)

    @property
    def peak_lr(self) -> float:
        adapter = self.settings.adapter
        default = ADAPTERS[adapter].lr or self.settings.default_lrs[adapter == "none"]
        return default if self.settings.lr is None else self.settings.lr

    def rows(self, step: int) -> Sequence[int]:
        """An epoch's last step takes the records that are left, however few."""
        epoch, place = divmod((step - 1) // self.settings.steps_per_batch, self._batches_per_epoch)
        size = self.settings.batch_size
        if not self.settings.shuffle:
            return range(self.records)[place * size : (place + 1) * size]
        return _shuffled(self.records, self.settings.seed, epoch)[place * size : (place + 1) * size].tolist()

    def spare_rows(self, step: int, attempt: int) -> Sequence[int]:
        """A further batch, from 1, for a step that needs more. The step's own records come last."""
        order = np.random.RandomState([self.settings.seed, step, 1]).permutation(self.records)
        order = order[np.argsort(np.isin(order, self.rows(step)), kind="stable")]
        size = self.settings.batch_size
        return order.take(range((attempt - 1) * size, attempt * size), mode="wrap").tolist()

    def start_of_next_batch(self, step: int) -> int | None:
        following = math.ceil(step / self.settings.steps_per_batch) * self.settings.steps_per_batch + 1
        return following if following <= self.steps else None

    def ends_batch(self, step: int) -> bool:
        """Only between batches does a run evaluate, save or stop."""
        return step % self.settings.steps_per_batch == 0 or step == self.steps

    def is_due(self, step: int, every: int | None) -> bool:
        """Whether a multiple of `every` is among the steps of the batch that `step` ends."""
        before = (step - 1) // self.settings.steps_per_batch * self.settings.steps_per_batch
        return every is not None and step // every > before // every

    def evaluates_after(self, step: int) -> bool:
        return step in (0, self.steps) or self.is_due(step, self.settings.eval_every)

    def lr(self, step: int) -> float:
        done = step - 1
        if done < self.warmup:
            return self.peak_lr * done / self.warmup
        progress = (done - self.warmup) / (self.steps - self.warmup)
        shares = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        floor = self.settings.lr_floor
        return self.peak_lr * (floor + (1 - floor) * shares[self.settings.schedule])


@lru_cache(maxsize=1)
def _shuffled(records: int, seed: int, epoch: int) -> np.ndarray:
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    return np.random.RandomState([seed, epoch]).permutation(records)
