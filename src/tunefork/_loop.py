"""The one training loop. It divides, steps, logs, evaluates and saves, and never asks which method it runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tunefork._data import Dataset
from tunefork._devices import Device
from tunefork._errors import PreparationError, RunFailedError
from tunefork._keeper import Keeper
from tunefork._meter import Meter, Purpose
from tunefork._objectives.base import Batch, Group, Objective, Scout
from tunefork._optimizer import Optimizer
from tunefork._passes import Passes, Work
from tunefork._schedule import Schedule
from tunefork._tally import Tally, figures_of
from tunefork._terminal import warn

MOST_SKIPS_IN_A_ROW = 3

Metrics = dict[str, Any]


@dataclass
class Loop:
    device: Device
    passes: Passes
    objective: Objective[Any, Any]
    scout: Scout
    optimizer: Optimizer
    schedule: Schedule
    data: Dataset
    # Gives the held-out metrics; None where nothing is held out.
    evaluate: Callable[[], Metrics] | None
    keeper: Keeper
    log: Callable[[Metrics], None]
    _batch: Batch[Group] = field(init=False)
    _steps_done: int = field(init=False)

    def run(self, steps_done: int = 0) -> None:
        self._steps_done = steps_done
        try:
            if not self.keeper.has_evaluated(steps_done):
                self.keeper.note_evaluation(steps_done, self._evaluation(steps_done))
            for step in range(steps_done + 1, self.schedule.steps + 1):
                self._report(step, "train", partial(self._step, step))
                self._steps_done = step
                self._watch_skips(step)
                if self.schedule.ends_batch(step):
                    self.keeper.after_step(step, self._evaluation(step))
        except PreparationError as error:
            self.keeper.save_and_fail(self._steps_done, error)

    def _step(self, step: int) -> Metrics:
        samples: Sequence[Mapping[str, Any]] = ()
        # A batch may serve several steps, as a rollout does.
        if self.schedule.ends_batch(step - 1):
            with self._meter.phase("data"), torch.no_grad():
                examples = [self.data[row] for row in self.schedule.rows(step)]
                self._batch = self.objective.prepare(examples, self.scout, step)
            samples = self._batch.samples
        sums, norm, scale = self.passes.run(self._batch.groups, self._find_gradients, Purpose.TRAINING)
        figures = figures_of(self.objective.weights, {**sums, **self._batch.known}, self._batch.counts)
        metrics: Metrics = {**figures, "grad_norm": norm, "lr": self.schedule.lr(step), "samples": samples}
        if math.isfinite(metrics["loss"]) and math.isfinite(norm):
            with self._meter.phase("optimizer"):
                self.optimizer.update(metrics["lr"], norm, scale)
        else:
            self.optimizer.skip()
            metrics["skipped"] = True
        self.optimizer.clear_gradients()
        return metrics

    def _find_gradients(self, work: Work[Group]) -> tuple[dict[str, float], float, float]:
        """The whole step's sums and gradient norm, the same on every rank, and the scale that the gradients have."""
        parallel, weights, counts = self.passes.parallel, self.objective.weights, self._batch.counts
        # One round, unless fp16 gradients overflow. No lower scale mends a loss that is not finite.
        for scale in self.optimizer.loss_scales():
            self.optimizer.clear_gradients()
            tally = Tally(self.device)
            for each in work:
                with parallel.accumulating(each.is_last):
                    with self._meter.phase("forward"):
                        sums = self.objective.sums(parallel.forward, each.groups)
                        terms = [sums[term] * (weight / max(counts[term], 1)) for term, weight in weights.items()]
                    with self._meter.phase("backward"):
                        (torch.stack(terms).sum() * (each.weight * scale)).backward()
                tally.add(sums, each.weight)
            # Where several ranks hold the same gradients, one of them answers for the norm.
            tally.add({"squared_norm": self.optimizer.squared_gradient_norm()}, parallel.is_first_replica)
            totals = tally.read(parallel.ranks)
            squared_norm = totals.pop("squared_norm")
            if math.isfinite(squared_norm) or not all(math.isfinite(totals[term]) for term in weights):
                break
        return totals, math.sqrt(squared_norm) / scale, scale

    def _watch_skips(self, step: int) -> None:
        if skips := self.optimizer.counters.skips_in_a_row:
            warn(f"Step {step} changed no weight: its loss or gradient is not finite.")
        if skips >= min(MOST_SKIPS_IN_A_ROW, self.schedule.steps):
            raise RunFailedError(
                f"The loss or gradient was not finite in {skips} steps in a row, up to step {step}. "
                "Try a lower --lr, or --precision fp32."
            )

    def _evaluation(self, step: int) -> float | None:
        if self.evaluate is None or not self.schedule.evaluates_after(step):
            return None
        return self._report(step, "eval", self.evaluate)["loss"]

    def _report(self, step: int, split: str, work: Callable[[], Metrics]) -> Metrics:
        self._meter.restart()
        metrics = {"step": step, "split": split, **work(), **self._meter.read()}
        self.log(metrics)
        return metrics

    @property
    def _meter(self) -> Meter:
        return self.passes.meter
