"""Evaluating held-out records: an objective's loss and metrics, and the scores of the model's own replies."""

from collections import ChainMap, Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunefork._core.phases import phase
from tunefork._core.sequences import Example, Score, TokenSequence
from tunefork._data import Dataset
from tunefork._generation.rollout_generator import RolloutGenerator
from tunefork._models.policy import Readout
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext
from tunefork._objectives.rollout import shown
from tunefork._runs.intervals import Mean, Observation, means_of
from tunefork._training.metrics import MetricAccumulator, Metrics, Purpose, mean_metrics
from tunefork._training.micro_batching import MicroBatch, MicroBatchRunner

# Not a function of the hardware, since a method's batch statistics depend on it.
MIN_RECORDS_AT_ONCE = 64


def in_parts(data: Dataset, size: int = MIN_RECORDS_AT_ONCE) -> Generator[list[Example], None, None]:
    """The examples, with their progress shown until it is closed."""
    start = 0
    with phase("evaluating", len(data), lambda: start):
        for start in range(0, len(data), size):
            yield [data[index] for index in range(len(data))[start : start + size]]


@torch.no_grad()
def evaluate(objective: Objective[Any, Any], context: StepContext, runner: MicroBatchRunner, data: Dataset) -> Metrics:
    """Under `by_record`, it also gives each metric as a `Mean`, from which its interval follows."""
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    samples: list[Mapping[str, Any]] = []
    observations: list[Observation] = []
    with closing(in_parts(data, max(MIN_RECORDS_AT_ONCE, objective.settings.batch_size))) as parts:
        for examples in parts:
            batch = objective.prepare_evaluation(examples, context)
            counts.update(batch.counts)
            sums.update(batch.precomputed)
            observations += batch.observations
            if batch.items:
                for attempt in runner.attempts(batch.items, Purpose.EVALUATION):
                    with attempt as micro_batches:
                        totals, by_item = _add_up(objective, runner, batch.items, micro_batches)
                sums.update(totals)
                observations += _by_record(examples, batch, by_item)
            samples = samples or list(batch.samples)
    metrics = mean_metrics(objective.loss_weights, sums, counts)
    means = _with_loss(means_of(observations), objective.loss_weights)
    by_record = {name: mean for name, mean in means.items() if name in metrics}
    return {**metrics, "records": len(data), "samples": samples, "by_record": by_record}


def _add_up(
    objective: Objective[Any, Any],
    runner: MicroBatchRunner,
    items: Sequence[BatchItem],
    micro_batches: Iterable[MicroBatch[BatchItem]],
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Over all ranks: each sum, and what each of the `items` adds to it."""
    accumulator, ranks = MetricAccumulator(runner.device), runner.parallel.ranks
    own: dict[BatchItem, Mapping[str, Tensor]] = {}
    for micro_batch in micro_batches:
        forward = _Replayed(runner.parallel.forward)
        accumulator.add(objective.loss_sums(forward, micro_batch.items), is_counted=micro_batch.is_counted)
        if micro_batch.is_counted:
            own |= {item: objective.loss_sums(forward, [item]) for item in micro_batch.items}
    totals = accumulator.all_reduce(ranks)
    parts = [sums[name].float() for sums in own.values() for name in totals]
    table = torch.stack(parts).view(len(own), -1).tolist() if own else []
    # Items are told apart by identity, which another process does not share.
    number_of = {item: number for number, item in enumerate(items)}
    by_rank = ranks.all_gather_object({number_of[item]: line for item, line in zip(own, table, strict=True)})
    lines = ChainMap(*by_rank)
    return totals, {name: [lines[number][n] for number in range(len(items))] for n, name in enumerate(totals)}


class _Replayed:
    """A `Forward` that runs a micro-batch once, and then answers for each of its items alone."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._outputs: dict[TokenSequence, Tensor] = {}

    def __call__(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, read: Readout | None = None
    ) -> Tensor:
        if all(each in self._outputs for each in sequences):
            return torch.cat([self._outputs[each] for each in sequences])
        outputs = self._forward(sequences, temperature, read)
        self._outputs.update(zip(sequences, outputs.split([each.target_count for each in sequences]), strict=True))
        return outputs


def _by_record(
    examples: Sequence[Example], batch: Batch[BatchItem], by_item: Mapping[str, Sequence[float]]
) -> Iterator[Observation]:
    items, row_of = batch.items, {each: example.row for example in examples for each in example.sequences}
    # Sampled items have sequences of their own, and each prompt has as many of them.
    rows = [
        next((row_of[each] for each in item.sequences if each in row_of), examples[n * len(examples) // len(items)].row)
        for n, item in enumerate(items)
    ]
    targets = np.array([item.target_count for item in items])
    for name, sums in by_item.items():
        # A sum is divided by the number of items, or else by a number of tokens.
        count = batch.counts[name]
        counts = np.ones(len(items)) if count == len(items) else targets * count / targets.sum()
        yield from zip(repeat(name), rows, sums, counts.tolist())


def _with_loss(means: dict[str, Mean], weights: Mapping[str, float]) -> dict[str, Mean]:
    """The loss is counted as its first term is, and a record pulls it as far as that record pulls the terms."""
    terms = [(weight, means[name]) for name, weight in weights.items() if name in means]
    if not terms or any(not np.array_equal(term.rows, terms[0][1].rows) for _, term in terms):
        return means
    first = terms[0][1]
    value, influences = (
        sum(weight * getattr(term, name) for weight, term in terms) for name in ("value", "influences")
    )
    return {"loss": Mean(first.rows, value * first.counts + influences * first.counts.mean(), first.counts), **means}


_PROMPTS_AT_ONCE = 1024
_SAMPLES = 6


@dataclass(frozen=True)
class TaskMetrics:
    generator: RolloutGenerator
    prompts: Dataset

    def __call__(self) -> Metrics:
        scores: list[Score] = []
        samples: list[dict[str, Any]] = []
        rows: list[int] = []
        cut_off = 0
        for start in range(0, len(self.prompts), _PROMPTS_AT_ONCE):
            examples = [self.prompts[row] for row in range(len(self.prompts))[start : start + _PROMPTS_AT_ONCE]]
            completions = self.generator.sample(examples, step=0)
            rows += [example.row for example in examples]
            cut_off += sum(not each.has_stopped for (each,) in completions)
            scores += [each for (each,) in self.generator.score(examples, completions)]
            for example, (each,), score in zip(
                examples[: _SAMPLES - len(samples)], completions, scores[start:], strict=False
            ):
                assert example.question is not None
                sample = {"prompt": example.question.prompt, **shown(each, score), "answer": example.question.answer}
                samples.append(sample | {f"metric/{name}": value for name, value in score.by_reward.items()})
        by_record = means_of(
            each for row, score in zip(rows, scores, strict=True) for each in observations_of(row, score)
        )
        metrics = {name: mean.value for name, mean in by_record.items()}
        return {**metrics, "metric_cut_off": cut_off / len(scores), "samples": samples, "by_record": by_record}


def observations_of(row: int, score: Score) -> Iterator[Observation]:
    """As `metric/NAME`. A metric counts only the replies on which it has an opinion."""
    return ((f"metric/{name}", row, value or 0.0, value is not None) for name, value in score.by_reward.items())
