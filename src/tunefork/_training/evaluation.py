"""Evaluating held-out records: an objective's loss and metrics, and the scores of the model's own replies."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from tunefork._core.phases import phase
from tunefork._core.sequences import Score
from tunefork._data import Dataset
from tunefork._generation.rollout_generator import RolloutGenerator
from tunefork._objectives.base import BatchItem, Objective, StepContext
from tunefork._objectives.rollout import shown
from tunefork._training.metrics import MetricAccumulator, Metrics, Purpose, mean_metrics
from tunefork._training.micro_batching import MicroBatch, MicroBatchRunner

# Not a function of the hardware, since a method's batch statistics depend on it.
_MIN_RECORDS_AT_ONCE = 64


@torch.no_grad()
def evaluate(objective: Objective[Any, Any], context: StepContext, runner: MicroBatchRunner, data: Dataset) -> Metrics:
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    samples: list[Mapping[str, Any]] = []
    size = max(_MIN_RECORDS_AT_ONCE, objective.settings.batch_size)
    start = 0
    with phase("evaluating", len(data), lambda: start):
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
            objective.loss_sums(runner.parallel.forward, micro_batch.items), is_counted=micro_batch.is_counted
        )
    return accumulator.all_reduce(runner.parallel.ranks)


_PROMPTS_AT_ONCE = 1024
_SAMPLES = 6


@dataclass(frozen=True)
class TaskMetrics:
    generator: RolloutGenerator
    prompts: Dataset

    def __call__(self) -> Metrics:
        scores: list[Score] = []
        samples: list[dict[str, Any]] = []
        cut_off = 0
        for start in range(0, len(self.prompts), _PROMPTS_AT_ONCE):
            examples = [self.prompts[row] for row in range(len(self.prompts))[start : start + _PROMPTS_AT_ONCE]]
            completions = self.generator.sample(examples, step=0)
            cut_off += sum(not each.has_stopped for (each,) in completions)
            scores += [each for (each,) in self.generator.score(examples, completions)]
            for example, (each,), score in zip(
                examples[: _SAMPLES - len(samples)], completions, scores[start:], strict=False
            ):
                assert example.question is not None
                sample = {"prompt": example.question.prompt, **shown(each, score), "answer": example.question.answer}
                samples.append(sample | mean_scores([score]))
        return {**mean_scores(scores), "metric_cut_off": cut_off / len(scores), "samples": samples}


def mean_scores(scores: Iterable[Score]) -> dict[str, float]:
    """As `metric/NAME`, over the replies on which each has an opinion."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for score in scores:
        for name, value in score.by_reward.items():
            values[name] += [] if value is None else [value]
    return {f"metric/{name}": fmean(each) if each else float("nan") for name, each in values.items()}
