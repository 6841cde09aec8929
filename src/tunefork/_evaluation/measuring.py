"""Measuring one loaded model on some records: each metric record by record, and what the model replied."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._core.heads import Head
from tunefork._core.kept import KeptAnswers
from tunefork._core.sequences import TEXT_TAKES, Completion, Example, Score, TokenSequence
from tunefork._data import Dataset
from tunefork._data.templates.responses import comparable_text
from tunefork._evaluation.choices import Chooser
from tunefork._evaluation.head_metrics import classifier_metrics, prediction_of, reranking_metrics, retrieval_metrics
from tunefork._evaluation.head_outputs import outputs_of
from tunefork._evaluation.labels import are_labels, label_metrics, probability_metrics
from tunefork._evaluation.task import Records, answer_of
from tunefork._job.stored import Training
from tunefork._models.policy import Readout
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext
from tunefork._objectives.preference import CachedReferenceObjective, ranking_sums, side_of, target_count
from tunefork._objectives.reward import RewardModeling, RewardSettings
from tunefork._objectives.rollout import Rollout, shown
from tunefork._objectives.sft import Sft
from tunefork._runs.intervals import Mean, Measure, Observation, Statistic, means_of
from tunefork._training.evaluation import evaluate, in_parts, observations_of
from tunefork._training.step_context import PolicyStepContext

# For each kind of judged data, what a method must take for its own loss to be defined on that data.
_JUDGED = {"pairs": ("pairs", "labels"), "labels": ("labels",)}
_TEXTS_AT_ONCE = 512


@dataclass
class Findings:
    measures: dict[str, Measure] = field(default_factory=dict)
    # What is no single number, such as the confusion table.
    tables: dict[str, Any] = field(default_factory=dict)
    # Each with its record's `row`, its `text`, `cut_off`, and with choices their `log_shares`.
    replies: list[dict[str, Any]] = field(default_factory=list)

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, each in metrics.items():
            (self.measures if isinstance(each, Mean | Statistic) else self.tables)[name] = each


class Measurer:
    """Its objectives outlive each model, and so remember the base's log-probabilities as their reference's."""

    def __init__(self, records: Records, training: Training | None) -> None:
        """With `training`, judged replies also get that method's own loss."""
        self._records, settings = records, records.job.settings
        self._own: Objective[Any, Any] | None = None
        if training and training.method.takes in _JUDGED.get(records.kind, ()):
            self._own = training.method.objective(training.settings)
        self._objective: Objective[Any, Any] = Preferences(settings) if records.kind in _JUDGED else Sft(settings)
        if records.kind == "scores":
            centering = {"centering": getattr(training.settings, "centering", 0) if training else 0}
            self._objective = RewardModeling(RewardSettings.model_validate(settings.model_dump() | centering))

    @torch.no_grad()
    def __call__(self, data: Dataset, context: PolicyStepContext, kept: KeptAnswers, has_base: bool) -> Findings:
        if self._records.kind == "rewards":
            return _generate(data, context, kept)
        if self._records.kind == "choices":
            return self._choose(data, context)
        if (head := self._records.job.source.head) and head.takes in TEXT_TAKES:
            return _read_by_head(head, data, context)
        means = evaluate(self._objective, context, context.runner, data)["by_record"]
        if self._own and (has_base or not self._own.needs_reference):
            means["loss"] = evaluate(self._own, context, context.runner, data)["by_record"]["loss"]
        if not has_base:
            means.pop("implicit_accuracy", None)
        return Findings(means)

    def _choose(self, data: Dataset, context: PolicyStepContext) -> Findings:
        job, choices = self._records.job, self._records.choices or []
        chooser, found = Chooser(choices, job.source.tokenizer, job.source.stop_ids), Findings()
        observations: list[Observation] = []
        with closing(in_parts(data)) as parts:
            for part in parts:
                examples = [each for each in part if each.question and not each.question.is_earlier_turn]
                chosen = chooser(examples, context, job.rewards, context.runner.parallel.ranks)
                for example, (log_shares, completion, score) in zip(examples, chosen, strict=True):
                    found.replies.append(_reply(example, completion, score) | {"log_shares": log_shares})
                    observations += observations_of(example.row, score)
        rows, answers, labels, log_shares = (
            [each[key] for each in found.replies] for key in ("row", "answer", "label", "log_shares")
        )
        found.add(probability_metrics(rows, np.array(list(map(choices.index, answers))), np.array(log_shares)))
        found.add(means_of(observations) | label_metrics(rows, answers, labels, choices))
        return found


def _read_by_head(head: Head, data: Dataset, context: StepContext) -> Findings:
    examples, outputs, found = list[Example](), list[np.ndarray](), Findings()
    with closing(in_parts(data, _TEXTS_AT_ONCE)) as parts:
        for part in parts:
            examples += part
            outputs += outputs_of(part, context)
    if head.takes != "classes":
        found.add((retrieval_metrics if head.kind == "vector" else reranking_metrics)(examples, outputs))
        return found
    found.add(classifier_metrics(head, examples, np.concatenate(outputs).astype(np.float64)))
    for example, (output,) in zip(examples, outputs, strict=True):
        said = prediction_of(head, output)["prediction"]
        text = ", ".join(said) if isinstance(said, list) else str(said)
        shares = {"log_shares": (output - np.logaddexp.reduce(output)).tolist()} if head.kind == "label" else {}
        found.replies.append({"row": example.row, "text": text, "cut_off": False, **shares})
    return found


def _generate(data: Dataset, context: StepContext, kept: KeptAnswers) -> Findings:
    def scored(examples: Sequence[Example]) -> dict[str, Any]:
        rollout = Rollout.generate(examples, context, step=0)
        groups = zip(examples, rollout.completions, rollout.scores, strict=True)
        replies = [(example, *each) for example, own, scores in groups for each in zip(own, scores, strict=True)]
        batch = rollout.as_evaluation()
        return {
            "observations": [
                *(each for example, _, score in replies for each in observations_of(example.row, score)),
                *(each for each in batch.observations if not each[0].startswith("reward/")),
            ],
            "replies": [_reply(*each) for each in replies],
            "samples": [
                {name.replace("reward/", "metric/"): value for name, value in each.items()} for each in batch.samples
            ],
        }

    def scored_once(number: int, examples: Sequence[Example]) -> dict[str, Any]:
        return kept.answers([f"{data.fingerprint} {number}"], lambda _: [scored(examples)])[0]

    with closing(in_parts(data)) as parts:
        answers = [scored_once(*each) for each in enumerate(parts)]
    found = Findings(replies=[each for part in answers for each in part["replies"]])
    found.add(means_of(each for part in answers for each in part["observations"]))
    last = [each for each in found.replies if not each["is_earlier_turn"]]
    rows, wanted, labels = ([each[key] for each in last] for key in ("row", "answer", "label"))
    found.add((label_metrics(rows, wanted, labels) if are_labels(wanted) else {}) | {"samples": answers[0]["samples"]})
    return found


def _reply(example: Example, completion: Completion, score: Score) -> dict[str, Any]:
    assert example.question is not None
    # A reply that was cut off names no label, since it may be the beginning of any longer text.
    is_whole = score.response and not score.response.is_cut_off
    return {
        "row": example.row,
        "is_earlier_turn": example.question.is_earlier_turn,
        "answer": answer_of(example.question),
        "text": shown(completion, score)["completion"],
        "label": comparable_text(score.response.final) if score.response and is_whole else "",
        "cut_off": not completion.has_stopped,
    }


class Preferences(CachedReferenceObjective[TrainSettings, BatchItem]):
    """By likelihood, and by its change from the base. The first model that it evaluates stays its reference."""

    loss_weights: Mapping[str, float] = {}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[BatchItem]:
        items = [BatchItem(example.sequences) for example in examples]
        read = (float(logprobs.sum()) for logprobs in context.forward_no_grad(items))
        observations = [
            (name, example.row, value, count)
            for example, reference in zip(examples, self.reference_logprobs(items, context), strict=True)
            for name, value, count in _metrics(example, list(islice(read, len(example.sequences))), reference)
        ]
        means = means_of(observations)
        counts, sums = ({name: getattr(each, key).sum() for name, each in means.items()} for key in ("counts", "sums"))
        return Batch([], counts, sums, observations=observations)

    def loss_sums(self, forward: Forward, items: Sequence[BatchItem]) -> Mapping[str, Tensor]:
        return {}


def _metrics(example: Example, own: list[float], reference: list[float]) -> Iterator[tuple[str, float, int]]:
    """Each with its sum and its count. The side that a labelled reply lacks has no tokens, and moves by 0."""
    sides = [[label == is_good for label in example.labels] for is_good in (True, False)]
    lengths = [target_count(side_of(example, is_good)) for is_good in (True, False)]
    logprobs = [sum(compress(own, side)) for side in sides]
    moves = [logprob - sum(compress(reference, side)) for logprob, side in zip(logprobs, sides, strict=True)]
    if all(lengths):
        yield "accuracy", _is_right(logprobs), 1
        yield "accuracy_per_token", _is_right([each / n for each, n in zip(logprobs, lengths, strict=True)]), 1
    yield "implicit_accuracy", _is_right(moves), 1
    yield "chosen_loss", -logprobs[0], lengths[0]
    yield "rejected_loss", -logprobs[1], lengths[1]


def _is_right(chosen_and_rejected: list[float]) -> float:
    return float(ranking_sums(torch.tensor([chosen_and_rejected], dtype=torch.float32))["accuracy"])


class ReadOnce:
    """A frozen policy's `Forward`, which keeps its answers for another objective, or for a command that goes on."""

    def __init__(self, forward: Forward, kept: KeptAnswers) -> None:
        self._forward, self._kept = forward, kept

    def __call__(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, read: Readout | None = None
    ) -> Tensor:
        """It answers on the host."""
        assert (temperature, read) == (1, None)

        def read_new(indices: list[int]) -> list[str]:
            new = [sequences[index] for index in indices]
            parts = self._forward(new).cpu().split([each.target_count for each in new])
            return [base64.b64encode(each.numpy().tobytes()).decode() for each in parts]

        keys = [hashlib.blake2b(each.ids.tobytes() + each.trained.tobytes()).hexdigest()[:32] for each in sequences]
        found = bytearray().join(map(base64.b64decode, self._kept.answers(keys, read_new)))
        outputs = torch.frombuffer(found, dtype=torch.float32)
        return outputs.view(sum(each.target_count for each in sequences), -1).squeeze(1)
