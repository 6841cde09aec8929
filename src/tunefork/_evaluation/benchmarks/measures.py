"""The harness's results as measures by document, which give intervals and paired comparisons."""

import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from lm_eval.api import metrics
from numpy.typing import NDArray

from tunefork._core.terminal import warn
from tunefork._runs.intervals import Mean, Measure, Statistic

# A metric, and the filter that the replies went through.
_Key = tuple[str, str]
_Aggregate = Callable[[list[Any]], Any]
# In a group, each task's documents have rows of their own.
_ROWS_PER_TASK = 2**32


def measures_of(results: dict[str, Any], tasks: Mapping[str, Any], groups: Mapping[str, Any]) -> dict[str, Measure]:
    by_task = {name: _of_task(name, task, results) for name, task in tasks.items()}
    by_group = {name: _of_group(group, by_task, results) for name, group in groups.items()}
    measures = {}
    for name, own in (by_group | by_task).items():
        has_filters = len({filter_name for _, filter_name in own}) > 1
        for (metric, filter_name), measure in own.items():
            measures[f"benchmark/{name}/{metric}" + (f"/{filter_name}" if has_filters else "")] = measure
    return measures


def _of_task(name: str, task: Any, results: dict[str, Any]) -> dict[_Key, Measure]:
    items: dict[_Key, dict[int, Any]] = defaultdict(dict)
    for sample in results["samples"][name]:
        for metric in sample["metrics"]:
            items[metric, sample["filter"]][sample["doc_id"]] = sample[metric]
    measures = {}
    for key, by_row in items.items():
        if isinstance(results["results"][name][",".join(key)], Real):
            measures[key] = _measure(by_row, task.aggregation().get(key[0], metrics.mean))
        else:
            warn(f"The metric {key[0]} of the benchmark {name} is no single number, so it is left out.")
    return measures


def _measure(by_row: dict[int, Any], aggregate: _Aggregate) -> Measure:
    if aggregate is metrics.mean:
        return Mean.of((row, value, 1) for row, value in by_row.items())
    if aggregate is metrics.nanmean:
        return Mean.of((row, value, not math.isnan(value)) for row, value in by_row.items())
    if aggregate is metrics.bits_per_byte:
        return Mean.of((row, -logprob / math.log(2), size) for row, (logprob, size) in by_row.items())
    items, known = list(by_row.values()), dict[bytes, float]()

    def function(weights: NDArray[np.int64]) -> float:
        # A corpus's BLEU takes long, and the interval and each comparison draw the same resamples.
        if (key := hashlib.sha256(weights.tobytes()).digest()) not in known:
            known[key] = _value(aggregate, [items[index] for index in np.repeat(np.arange(len(items)), weights)])
        return known[key]

    scores = np.nan_to_num([_score(aggregate, item) for item in items])
    return Statistic(np.array(list(by_row), np.int64), function, scores)


def _score(aggregate: _Aggregate, item: Any) -> float:
    """F1 and its like get a gold and a predicted label. They say nothing of one document, which is right or wrong."""
    is_labels = isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(each, Integral) for each in item)
    return float(item[0] == item[1]) if is_labels else _value(aggregate, [item])


def _value(aggregate: _Aggregate, items: list[Any]) -> float:
    """The harness has aggregated all the documents, but a few of them may lack a label, or one side of a pair."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return float(aggregate(items))
    except (ArithmeticError, AssertionError, LookupError, ValueError):
        return math.nan


def _of_group(group: Any, by_task: dict[str, dict[_Key, Measure]], results: dict[str, Any]) -> dict[_Key, Measure]:
    names = [task.task_name for task in group.get_all_tasks()]
    measures = {}
    for rule in group.aggregate_metric_list or []:
        for key in dict.fromkeys(key for name in names for key in by_task[name]):
            if key[0] == rule.metric and (rule.filter_list is None or key[1] in rule.filter_list):
                members = [name for name in names if key in by_task[name]]
                sizes = [results["results"][name]["sample_len"] if rule.weight_by_size else 1 for name in members]
                measures[key] = _weighted([by_task[name][key] for name in members], sizes)
    return measures


def _weighted(parts: Sequence[Measure], sizes: Sequence[int]) -> Measure:
    """The mean of the parts' values."""
    rows = np.concatenate([part.rows + index * _ROWS_PER_TASK for index, part in enumerate(parts)])
    means = [part for part in parts if isinstance(part, Mean) and len(part.rows)]
    if len(means) == len(parts):
        factors = np.concatenate(
            [np.full(len(part.rows), size / part.counts.sum()) for part, size in zip(means, sizes, strict=True)]
        )
        sums, counts = np.concatenate([(part.sums, part.counts) for part in means], axis=1) * factors
        return Mean(rows, sums, counts)
    starts = np.cumsum([len(part.rows) for part in parts[:-1]], dtype=int)

    def function(weights: NDArray[np.int64]) -> float:
        values = [_resampled(*each) for each in zip(parts, np.split(weights, starts), strict=True)]
        return float(np.average(values, weights=sizes))

    return Statistic(rows, function, np.concatenate([part.scores for part in parts]))


def _resampled(measure: Measure, weights: NDArray[np.int64]) -> float:
    if not weights.any():
        return math.nan
    if isinstance(measure, Statistic):
        return measure.function(weights)
    return float(weights @ measure.sums / (weights @ measure.counts))
