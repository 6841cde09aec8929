"""Precision, recall, F1 and the confusion table, where the answers are a few labels."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

_MOST_LABELS, _LONGEST_LABEL = 20, 60
_OTHER = "(other)"


def label_metrics(answers_and_replies: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Empty unless the answers are few, short and repeated. A reply that is no label counts as `(other)`."""
    counts = Counter(answer for answer, _ in answers_and_replies)
    are_few = 2 <= len(counts) <= min(_MOST_LABELS, len(answers_and_replies) - 1)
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
