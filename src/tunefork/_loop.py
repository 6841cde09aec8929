"""The one training loop. It divides, steps, logs and evaluates, and never asks which method it runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tunefork._data import Dataset
from tunefork._errors import RunFailedError
from tunefork._forest import cut_micro_batches
from tunefork._meter import Meter
from tunefork._models.policy import FastPath, Policy
from tunefork._objectives.base import Batch, Group, Objective
from tunefork._optimizer import LossScale, Optimizer
from tunefork._schedule import Schedule
from tunefork._terminal import warn

MOST_SKIPS_IN_A_ROW = 3
_EVALUATED_AT_ONCE = 64

Metrics = dict[str, Any]


@dataclass
class Loop:
    policy: Policy
    objective: Objective
    optimizer: Optimizer
    loss_scale: LossScale
    schedule: Schedule
    data: Dataset
    eval_data: Dataset | None
    micro_tokens: int
    meter: Meter
    log: Callable[[Metrics], None]

    def run(self) -> None:
        eval_every = self.schedule.settings.eval_every
        skips = 0
        self.meter.restart()
        self._log_evaluation(0)
        for step in range(1, self.schedule.steps + 1):
            metrics = self._report(step, "train", self._step(step))
            skips = skips + 1 if metrics.get("skipped") else 0
            if skips:
                warn(f"Step {step} changed no weight: its loss or gradient is not finite.")
            if skips == min(MOST_SKIPS_IN_A_ROW, self.schedule.steps):
                raise RunFailedError(
                    f"The loss or gradient was not finite in {skips} steps in a row, up to step {step}. "
                    "Try a lower --lr, or --precision fp32."
                )
            if step == self.schedule.steps or (eval_every and step % eval_every == 0):
                self._log_evaluation(step)

    def _step(self, step: int) -> Metrics:
        with self.meter.phase("data"):
            batch = self._prepare(self.data, self.schedule.rows(step))
            micro_batches = self._cut(batch)
        lr = self.schedule.lr(step)
        for scale in self.loss_scale.candidates():
            loss, norm = self._accumulate_gradients(micro_batches, batch.counts, scale)
            if math.isfinite(norm) or not math.isfinite(loss):
                break
        metrics = {"loss": loss, "grad_norm": norm, "lr": lr}
        self.meter.count(micro_batches, trains=True)
        if math.isfinite(loss) and math.isfinite(norm):
            with self.meter.phase("optimizer"):
                self.optimizer.update(lr, norm, scale)
            self.loss_scale.note_success(scale)
        else:
            metrics["skipped"] = True
        self.optimizer.clear_gradients()
        return metrics

    def _accumulate_gradients(
        self, micro_batches: Sequence[Sequence[Group]], counts: Mapping[str, int], scale: float
    ) -> tuple[float, float]:
        """The step's loss and gradient norm."""
        self.optimizer.clear_gradients()
        shares = []
        for groups in micro_batches:
            with self.meter.phase("forward"):
                share = self._loss(self.objective.sums(self.policy, groups), counts)
            with self.meter.phase("backward"):
                (share * scale).backward()
            shares.append(share.detach())
        # The step's only read from the device.
        loss, scaled_norm = torch.stack([torch.stack(shares).sum(), self.optimizer.gradient_norm()]).tolist()
        return loss, scaled_norm / scale

    def _log_evaluation(self, step: int) -> None:
        if self.eval_data is not None:
            self._report(step, "eval", self._evaluate(self.eval_data))

    @torch.no_grad()
    def _evaluate(self, data: Dataset) -> Metrics:
        sums: dict[str, Tensor] = {}
        counts: Counter[str] = Counter()
        for rows in _in_chunks(range(len(data)), _EVALUATED_AT_ONCE):
            batch = self._prepare(data, rows)
            micro_batches = self._cut(batch)
            counts.update(batch.counts)
            self.meter.count(micro_batches, trains=False)
            for groups in micro_batches:
                for term, value in self.objective.sums(self.policy, groups).items():
                    sums[term] = sums.get(term, 0) + value
        return {"loss": float(self._loss(sums, counts)), "records": len(data)}

    @torch.no_grad()
    def _prepare(self, data: Dataset, rows: Sequence[int]) -> Batch:
        return self.objective.prepare([data[row] for row in rows])

    def _cut(self, batch: Batch) -> list[list[Group]]:
        # Without the forest each sequence is a pass of its own, and holding several at once only costs memory.
        budget = self.micro_tokens if FastPath.FOREST in self.policy.fast_paths else 0
        cuts = cut_micro_batches(batch.groups, budget, self.policy.regime)
        return [[batch.groups[index] for index in cut] for cut in cuts]

    def _loss(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> Tensor:
        terms = [sums[term] * (weight / counts[term]) for term, weight in self.objective.weights.items()]
        return torch.stack(terms).sum()

    def _report(self, step: int, split: str, results: Metrics) -> Metrics:
        metrics = {"step": step, "split": split, **results, **self.meter.read()}
        self.log(metrics)
        self.meter.restart()
        return metrics


def _in_chunks(rows: range, size: int) -> Iterator[range]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
