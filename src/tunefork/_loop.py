"""The one training loop. It divides, steps, logs, evaluates and saves, and never asks which method it runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tunefork._budget import Budget, Pass
from tunefork._data import Dataset
from tunefork._devices import Device
from tunefork._errors import RunFailedError
from tunefork._forest import count_nodes
from tunefork._keeper import Keeper
from tunefork._meter import Meter
from tunefork._objectives.base import Batch, Objective
from tunefork._optimizer import Optimizer
from tunefork._parallel import Parallel
from tunefork._schedule import Schedule
from tunefork._terminal import warn

MOST_SKIPS_IN_A_ROW = 3
_EVALUATED_AT_ONCE = 64

Metrics = dict[str, Any]
# Each micro-batch of this rank with its weight: 1, or 0 for a pass that only keeps step with the other ranks.
Work = Sequence[tuple[Pass, float]]
T = TypeVar("T")


@dataclass
class Loop:
    device: Device
    parallel: Parallel
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    data: Dataset
    eval_data: Dataset | None
    budget: Budget
    meter: Meter
    keeper: Keeper
    log: Callable[[Metrics], None]
    _latest_pass: Pass = field(default=(), init=False)

    def run(self, steps_done: int = 0) -> None:
        last, eval_every = self.schedule.steps, self.schedule.settings.eval_every
        if steps_done == 0:
            self._evaluation(0)
        for step in range(steps_done + 1, last + 1):
            self._report(step, "train", partial(self._step, step))
            if skips := self.optimizer.counters.skips_in_a_row:
                warn(f"Step {step} changed no weight: its loss or gradient is not finite.")
            if skips >= min(MOST_SKIPS_IN_A_ROW, last):
                raise RunFailedError(
                    f"The loss or gradient was not finite in {skips} steps in a row, up to step {step}. "
                    "Try a lower --lr, or --precision fp32."
                )
            eval_loss = self._evaluation(step) if step == last or (eval_every and step % eval_every == 0) else None
            self.keeper.after_step(step, eval_loss, is_last=step == last)

    def _step(self, step: int) -> Metrics:
        with self.meter.phase("data"):
            batch = self._prepare(self.data, self.schedule.rows(step))
        loss, norm, scale = self._within_memory(batch, partial(self._find_gradients, batch.counts), trains=True)
        metrics: Metrics = {"loss": loss, "grad_norm": norm, "lr": self.schedule.lr(step)}
        if math.isfinite(loss) and math.isfinite(norm):
            with self.meter.phase("optimizer"):
                self.optimizer.update(metrics["lr"], norm, scale)
        else:
            self.optimizer.skip()
            metrics["skipped"] = True
        self.optimizer.clear_gradients()
        return metrics

    def _find_gradients(self, counts: Mapping[str, int], work: Work) -> tuple[float, float, float]:
        """The whole step's loss and gradient norm, the same on every rank, and the scale that the gradients have."""
        for scale in self.optimizer.loss_scales():
            self.optimizer.clear_gradients()
            totals = torch.zeros(2, device=self.device.torch)
            for number, (groups, weight) in enumerate(work, 1):
                with self.parallel.accumulating(is_last=number == len(work)):
                    with self.meter.phase("forward"):
                        share = weight * self._loss(self._sums(groups), counts)
                    with self.meter.phase("backward"):
                        (share * scale).backward()
                totals[0] += share.detach()
            if self.parallel.is_first_replica:
                totals[1] = self.optimizer.squared_gradient_norm()
            # The step's only read from the device.
            loss, squared_norm = self.parallel.ranks.sum(totals).tolist()
            if math.isfinite(squared_norm) or not math.isfinite(loss):
                break
        return loss, math.sqrt(squared_norm) / scale, scale

    def _evaluation(self, step: int) -> float | None:
        if self.eval_data is None:
            return None
        return self._report(step, "eval", partial(self._evaluate, self.eval_data))["loss"]

    @torch.no_grad()
    def _evaluate(self, data: Dataset) -> Metrics:
        sums: list[Mapping[str, Tensor]] = []
        counts: Counter[str] = Counter()
        for rows in _in_chunks(range(len(data)), _EVALUATED_AT_ONCE * self.parallel.ranks.size):
            batch = self._prepare(data, rows)
            counts.update(batch.counts)
            sums += self._within_memory(batch, self._weighted_sums, trains=False)
        loss = torch.stack([self._loss(each, counts) for each in sums]).sum(0, keepdim=True)
        return {"loss": float(self.parallel.ranks.sum(loss)), "records": len(data)}

    def _weighted_sums(self, work: Work) -> list[Mapping[str, Tensor]]:
        results = [(self._sums(groups), weight) for groups, weight in work]
        return [{term: weight * value for term, value in sums.items()} for sums, weight in results]

    def _within_memory(self, batch: Batch, do: Callable[[Work], T], trains: bool) -> T:
        """Do this rank's share of the batch, in smaller passes each time that memory runs out."""
        while True:
            shares = self.budget.cut(batch.groups)
            own = shares[self.parallel.ranks.rank]
            idle = self.parallel.passes(len(own), max(map(len, shares))) - len(own)
            work = [(groups, 1.0) for groups in own] + [([min(batch.groups, key=count_nodes)], 0.0)] * idle
            try:
                result = do(work)
            except (RuntimeError, MemoryError) as error:
                if not self.device.is_out_of_memory(error):
                    raise
            else:
                self.meter.count([each for share in shares for each in share], trains)
                return result
            # Only here, past the handler, has the error let go of the failed pass's tensors.
            self.budget.shrink(self._latest_pass)
            self.parallel.recover()
            self.optimizer.clear_gradients()
            self.device.empty_cache()

    def _sums(self, groups: Pass) -> Mapping[str, Tensor]:
        self._latest_pass = groups
        return self.objective.sums(self.parallel.forward, groups)

    @torch.no_grad()
    def _prepare(self, data: Dataset, rows: Sequence[int]) -> Batch:
        return self.objective.prepare([data[row] for row in rows])

    def _loss(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> Tensor:
        terms = [sums[term] * (weight / counts[term]) for term, weight in self.objective.weights.items()]
        return torch.stack(terms).sum()

    def _report(self, step: int, split: str, work: Callable[[], Metrics]) -> Metrics:
        self.meter.restart()
        metrics = {"step": step, "split": split, **work(), **self.meter.read()}
        self.log(metrics)
        return metrics


def _in_chunks(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
