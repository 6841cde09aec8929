"""What `eval` measures where no training objective serves: the ranking of judged replies, scores and labels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._core.sequences import Example, Response, Score, TokenSequence
from tunefork._data.templates.responses import comparable_text, parse_response
from tunefork._models.policy import Readout
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext
from tunefork._objectives.preference import CachedReferenceObjective, ranking_sums, side_of, target_count
from tunefork._objectives.rollout import Episode, Rollout
from tunefork._training.evaluation import mean_scores


class GeneratedRewards(Objective[TrainSettings, Episode]):
    """Samples a reply to each prompt, and scores it."""

    loss_weights: Mapping[str, float] = {}

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self._scores: list[Score] = []
        self._answers_and_replies: list[tuple[str, str]] = []

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Episode]:
        rollout = Rollout.generate(examples, context, step=0)
        for example, scores in zip(examples, rollout.scores, strict=True):
            self._scores += scores
            if example.question and not example.question.is_earlier_turn:
                answer = comparable_text(parse_response(example.question.answer or "").final)
                self._answers_and_replies += [(answer, _as_label(each.response)) for each in scores if each.response]
        return rollout.as_evaluation()

    def take_metrics(self) -> dict[str, Any]:
        """Of the replies since the last call."""
        metrics = mean_scores(self._scores) | label_metrics(self._answers_and_replies)
        self._scores, self._answers_and_replies = [], []
        return metrics

    def loss_sums(self, forward: Forward, items: Sequence[Episode]) -> Mapping[str, Tensor]:
        return {}


class Preferences(CachedReferenceObjective[TrainSettings, BatchItem]):
    """By likelihood, and by its change from the base. The first model that it evaluates stays its reference."""

    loss_weights: Mapping[str, float] = {}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[BatchItem]:
        items = [BatchItem(example.sequences) for example in examples]
        read = (float(logprobs.sum()) for logprobs in context.forward_no_grad(items))
        sums: defaultdict[str, float] = defaultdict(float)
        counts: defaultdict[str, float] = defaultdict(float)
        for example, reference in zip(examples, self.reference_logprobs(items, context), strict=True):
            for name, value, count in _metrics(example, list(islice(read, len(example.sequences))), reference):
                sums[name] += value
                counts[name] += count
        return Batch([], counts, sums)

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
    """A frozen policy's `Forward`, for several objectives that ask about the same sequences. It answers on the host."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._read: dict[bytes, Tensor] = {}

    def __call__(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, read: Readout | None = None
    ) -> Tensor:
        assert (temperature, read) == (1, None)
        keys = [each.ids.tobytes() + each.trained.tobytes() for each in sequences]
        if new := {key: each for key, each in zip(keys, sequences, strict=True) if key not in self._read}:
            values = self._forward(list(new.values())).cpu()
            self._read.update(zip(new, values.split([each.target_count for each in new.values()]), strict=True))
        return torch.cat([self._read[key] for key in keys])


_MAX_LABELS, _LONGEST_LABEL = 20, 60
_OTHER = "(other)"


def _as_label(response: Response) -> str:
    """A reply that was cut off names no label, since it may be the beginning of any longer text."""
    return "" if response.is_cut_off else comparable_text(response.final)


def label_metrics(answers_and_replies: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Empty unless the answers are few, short and repeated. A reply that is no label counts as `(other)`."""
    counts = Counter(answer for answer, _ in answers_and_replies)
    are_few = 2 <= len(counts) <= min(_MAX_LABELS, len(answers_and_replies) - 1)
    if not are_few or not all(0 < len(label) <= _LONGEST_LABEL and "\n" not in label for label in counts):
        return {}
    labels = sorted(counts)
    cells = Counter((answer, reply if reply in counts else _OTHER) for answer, reply in answers_and_replies)
    columns = labels + [_OTHER] * any(reply == _OTHER for _, reply in cells)
    by_label = {}
    for label in labels:
        right, given = cells[label, label], sum(cells[answer, label] for answer in labels)
        by_label[label] = {
            "precision": right / given if given else 0.0,
            "recall": right / counts[label],
            "f1": 2 * right / (given + counts[label]),
            "count": counts[label],
        }
    return {
        "macro_f1": fmean(each["f1"] for each in by_label.values()),
        "labels": by_label,
        "confusion": {answer: {reply: cells[answer, reply] for reply in columns} for answer in labels},
    }
