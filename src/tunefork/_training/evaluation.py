"""An objective's loss and metrics on held-out records."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tunefork._data import Dataset
from tunefork._objectives.base import BatchItem, Objective, StepContext
from tunefork._training.metrics import MetricAccumulator, Metrics, mean_metrics
from tunefork._training.micro_batching import MicroBatch, MicroBatchRunner
from tunefork._training.throughput import Purpose

# Not a function of the hardware, since a method's batch statistics depend on it.
_FEWEST_RECORDS_AT_ONCE = 64


@torch.no_grad()
def evaluate(objective: Objective[Any, Any], context: StepContext, runner: MicroBatchRunner, data: Dataset) -> Metrics:
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    samples: list[Mapping[str, Any]] = []
    size = max(_FEWEST_RECORDS_AT_ONCE, objective.settings.batch_size)
    for start in range(0, len(data), size):
        batch = objective.prepare_evaluation([data[row] for row in range(len(data))[start : start + size]], context)
        counts.update(batch.counts)
        sums.update(batch.precomputed)
        if batch.items:
            for attempt in runner.attempts(batch.items, Purpose.EVALUATION):
                with attempt as micro_batches:
                    sums.update(_add_up(objective, runner, micro_batches))
        samples = samples or list(batch.samples)
    return {**mean_metrics(objective.loss_weights, sums, counts), "records": len(data), "samples": samples}


def _add_up(
    objective: Objective[Any, Any], runner: MicroBatchRunner, micro_batches: Iterable[MicroBatch[BatchItem]]
) -> dict[str, float]:
    accumulator = MetricAccumulator(runner.device)
    for micro_batch in micro_batches:
        accumulator.add(
            objective.loss_sums(runner.parallel.forward, micro_batch.items), is_counted=not micro_batch.is_filler
        )
    return accumulator.all_reduce(runner.parallel.ranks)
