"""The metrics of a model that names labels: F1, the confusion table, calibration and the ROC area."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._runs.intervals import Floats, Mean, Measure, Statistic, interval

Indices = NDArray[np.int64]

_MAX_LABELS, _LONGEST_LABEL = 20, 60
_OTHER = "(other)"
_CONFIDENCE_BINS = 10


def are_labels(answers: Sequence[str]) -> bool:
    """Whether the answers are few, short and repeated."""
    labels = set(answers)
    are_few = 2 <= len(labels) <= min(_MAX_LABELS, len(answers) - 1)
    return are_few and all(0 < len(label) <= _LONGEST_LABEL and "\n" not in label for label in labels)


def label_metrics(
    rows: Sequence[int], answers: Sequence[str], replies: Sequence[str], others: Sequence[str] = ()
) -> dict[str, Any]:
    """`macro_f1` is over the labels that are some record's answer. A reply that is none of those, nor one of the
    `others`, counts as `(other)`.
    """
    labels = sorted(set(answers))
    named = [reply if reply in labels or reply in others else _OTHER for reply in replies]
    columns, cells = labels + sorted({*named} - {*labels}), Counter(zip(answers, named, strict=True))
    number_of = {label: number for number, label in enumerate(columns)}
    wanted, given = (np.array([number_of[label] for label in each]) for each in (answers, named))
    records, record_of = np.unique(rows, return_inverse=True)

    def macro_f1(weights: Indices) -> float:
        own = weights[record_of]
        right, asked, said = (
            np.bincount(of, each, len(columns))
            for of, each in ((wanted, own * (wanted == given)), (wanted, own), (given, own))
        )
        return float(np.mean(2 * right[asked > 0] / (asked + said)[asked > 0]))

    by_label, intervals = {}, {}
    for number, label in enumerate(labels):
        is_asked, is_said = (wanted == number) * 1.0, (given == number) * 1.0
        right = is_asked * is_said
        parts = {"precision": (right, is_said), "recall": (right, is_asked), "f1": (2 * right, is_asked + is_said)}
        means = {name: Mean.of(zip(rows, *each, strict=True)) for name, each in parts.items()}
        by_label[label] = {name: mean.value if len(mean.rows) else 0.0 for name, mean in means.items()}
        by_label[label]["count"] = int(is_asked.sum())
        intervals[label] = {name: interval(mean) for name, mean in means.items()}
    return {
        "macro_f1": Statistic(records, macro_f1, _by_record(record_of, wanted == given)),
        "labels": by_label,
        "label_intervals": intervals,
        "confusion": {answer: {reply: cells[answer, reply] for reply in columns} for answer in labels},
    }


def probability_metrics(rows: Sequence[int], answers: Indices, log_shares: Floats) -> dict[str, Measure]:
    """`log_shares` is (replies, labels), and `answers` are indices of its columns."""
    records, record_of = np.unique(rows, return_inverse=True)
    losses, is_right = -log_shares[np.arange(len(answers)), answers], log_shares.argmax(1) == answers
    confidence = np.exp(log_shares.max(1))
    bins = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int)

    def gaps(weights: Indices) -> Floats:
        return np.bincount(bins, weights[record_of] * (confidence - is_right)) / weights[record_of].sum()

    own_gaps = gaps(np.ones(len(records), np.int64))
    metrics: dict[str, Measure] = {
        "accuracy": Mean.of(zip(rows, is_right, np.ones(len(rows)), strict=True)),
        "loss": Mean.of(zip(rows, losses, np.ones(len(rows)), strict=True)),
        "calibration_error": Statistic(
            records,
            lambda weights: float(np.abs(gaps(weights)).sum()),
            _by_record(record_of, np.abs(confidence - is_right)),
            noise=lambda weights: float(np.abs(gaps(weights) - own_gaps).sum()),
        ),
    }
    if log_shares.shape[1] == 2 and len(set(answers.tolist())) == 2:
        # The difference of the logarithms still ranks records whose probabilities have all rounded to 1.
        level = np.unique(log_shares[:, 1] - log_shares[:, 0], return_inverse=True)[1]

        def roc_auc(weights: Indices) -> float:
            negative, positive = (np.bincount(level, weights[record_of] * (answers == side)) for side in (0, 1))
            pairs = negative.sum() * positive.sum()
            return float(positive @ (negative.cumsum() - negative / 2) / pairs) if pairs else np.nan

        metrics["roc_auc"] = Statistic(records, roc_auc, _by_record(record_of, np.exp(-losses)))
    return metrics


def _by_record(record_of: Indices, values: NDArray[Any]) -> Floats:
    return np.bincount(record_of, values) / np.bincount(record_of)
