"""95% intervals of a metric, and of the difference between two models on the same records.

The record is the unit of sampling, so all its turns, pairs and samples count as one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Observation = tuple[str, int, float, float]
"""A metric's name, a record's row, and what that record adds to the metric's sum and to its count."""

_Z = 1.959963984540054
_RESAMPLES = 400
# Relative to a record's score. The same weights differ by less when they are merged, or read in other micro-batches.
_ROUNDING = 1e-4
# With fewer records that differ, equal models have all of them on one side more than 5% of the time.
_FEWEST_GAPS = 6


@dataclass(frozen=True)
class Mean:
    """A sum over records, divided by a count over records, such as a loss per token."""

    # Sorted, and each once.
    rows: NDArray[np.int64]
    sums: Floats
    counts: Floats

    @classmethod
    def of(cls, observations: Iterable[tuple[int, float, float]]) -> Self:
        """From a row, a sum and a count each. A row may come several times, and one with no count is left out."""
        table = np.array([each for each in observations if each[2]], np.float64).reshape(-1, 3)
        rows, which = np.unique(table[:, 0].astype(np.int64), return_inverse=True)
        sums, counts = (np.bincount(which, table[:, column], len(rows)).astype(np.float64) for column in (1, 2))
        return cls(rows, sums, counts)

    @property
    def value(self) -> float:
        return float(self.sums.sum() / self.counts.sum()) if len(self.rows) else math.nan

    @property
    def scores(self) -> Floats:
        return self.sums / self.counts

    @property
    def influences(self) -> Floats:
        """How far each record pulls the value, by the delta method. For equal counts, its score less the mean."""
        return (self.sums - self.value * self.counts) / self.counts.mean()

    def on(self, rows: NDArray[np.int64]) -> "Mean":
        own = np.isin(self.rows, rows)
        return Mean(self.rows[own], self.sums[own], self.counts[own])


@dataclass(frozen=True)
class Statistic:
    """A metric that is no mean over records, such as macro F1. Its interval comes from a seeded bootstrap."""

    rows: NDArray[np.int64]
    # From how many times each of the `rows` is taken, to the metric, or NaN where that is not defined.
    function: Callable[[NDArray[np.int64]], float]
    # For each of the `rows`, a score by which two models are called better or worse on that record.
    scores: Floats
    # For a metric that noise biases upwards: by how much a resample shows that it could, from the same weights.
    noise: Callable[[NDArray[np.int64]], float] | None = None

    @property
    def value(self) -> float:
        return float(self.function(np.ones(len(self.rows), np.int64)))

    def on(self, rows: NDArray[np.int64]) -> "Statistic":
        own = np.isin(self.rows, rows)

        def function(weights: NDArray[np.int64]) -> float:
            spread = np.zeros(len(own), np.int64)
            spread[own] = weights
            return self.function(spread)

        return Statistic(self.rows[own], function, self.scores[own])


Measure = Mean | Statistic


def means_of(observations: Iterable[Observation]) -> dict[str, Mean]:
    by_name: defaultdict[str, list[tuple[int, float, float]]] = defaultdict(list)
    for name, row, total, count in observations:
        by_name[name].append((row, total, count))
    return {name: Mean.of(each) for name, each in by_name.items()}


def interval(measure: Measure, is_unbounded: bool = False) -> list[float] | None:
    """None where the value is not finite, or one record's value has no bounds.

    Scores that all lie from 0 to 1 are taken for shares, unless the metric `is_unbounded`, as a loss is.
    """
    count, value, scores = len(measure.rows), measure.value, measure.scores
    if not math.isfinite(value):
        return None
    is_share = not is_unbounded and _is_share(measure)
    if count == 1 and not is_share:
        return None
    if isinstance(measure, Statistic):
        variance = _bootstrap_variance(measure.function, count)
    elif is_share and np.isin(scores, (0, 1)).all() and np.ptp(measure.counts) == 0:
        return _wilson(value, count)
    else:
        variance = float(np.square(measure.influences).sum()) / max(count * (count - 1), 1)
    margin = _t(count - 1) * math.sqrt(variance)
    if isinstance(measure, Statistic) and measure.noise:
        bias = float(np.quantile(_resampled(measure.noise, count), 0.95))
        return [max(0.0, value - bias), min(1.0, value + margin)]
    if is_share:
        # As many right-or-wrong records as would give this margin (Korn and Graubard 1998).
        has_spread = margin > 1e-12 and 0 < value < 1
        return _wilson(value, value * (1 - value) * (_Z / margin) ** 2 if has_spread else count)
    if value > 0 and scores.min() >= 0:  # Losses and lengths are skewed to the right, and their logarithms less so.
        return [value * math.exp(-margin / value), value * math.exp(margin / value)]
    return [value - margin, value + margin]


def versus(
    model: Measure, other: Measure, lower_is_better: bool = False, is_unbounded: bool = False
) -> dict[str, Any] | None:
    """The `model` less the `other`, on the records that both have scored. None if there are none."""
    rows = np.intersect1d(model.rows, other.rows)
    model, other, count = model.on(rows), other.on(rows), len(rows)
    if not count or not math.isfinite(difference := model.value - other.value):
        return None
    gaps = gaps_between(model, other)
    is_share = not is_unbounded and _is_share(model) and _is_share(other)
    if isinstance(model, Mean) and isinstance(other, Mean):
        variance = float(np.square(model.influences - other.influences).sum()) / count**2
    else:
        assert isinstance(model, Statistic) and isinstance(other, Statistic)  # noqa: PT018
        variance = _bootstrap_variance(lambda weights: model.function(weights) - other.function(weights), count)
    if not gaps.any():
        # Ties on a few right-or-wrong records do not show that the models are equal on others.
        margin = abs(difference) + (_Z / (count + 2) if is_share else 0)
        bounds: list[float] | None = [-margin, margin]
    elif is_share:
        # Agresti and Min (2005) add half a record that is better, half one that is worse, and one that ties.
        widest, total = float(np.abs(gaps).max()), count + 2
        centre = difference * count / total
        squares = count * (count * variance + difference**2) + widest**2
        margin = (_Z if widest == 1 else _t(total - 1)) * math.sqrt(max(squares / total - centre**2, 0) / total)
        inside = [centre - margin, centre + margin, difference, *[0.0] * bool(np.count_nonzero(gaps) < _FEWEST_GAPS)]
        bounds = [max(min(inside), -1.0), min(max(inside), 1.0)]
    else:
        margin = _t(count - 1) * math.sqrt(variance * count / max(count - 1, 1))
        bounds = [difference - margin, difference + margin] if count > 1 else None
    higher, lower = int((gaps > 0).sum()), int((gaps < 0).sum())
    better, worse = (lower, higher) if lower_is_better else (higher, lower)
    return {"difference": difference, "interval": bounds, "better": better, "worse": worse, "records": count}


def gaps_between(model: Measure, other: Measure) -> Floats:
    """Record by record, for two measures of the same rows. A gap that may be rounding is 0."""
    gaps = model.scores - other.scores
    return np.where(np.abs(gaps) <= _ROUNDING * np.maximum(np.abs(model.scores), np.abs(other.scores)), 0, gaps)


def is_beyond_noise(comparison: Mapping[str, Any]) -> bool:
    return bool(bounds := comparison["interval"]) and not bounds[0] <= 0 <= bounds[1]


def _is_share(measure: Measure) -> bool:
    return bool(measure.scores.min() >= 0 and measure.scores.max() <= 1 and 0 <= measure.value <= 1)


def _wilson(share: float, count: float) -> list[float]:
    pull = _Z**2 / count
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side * margin) / (1 + pull) for side in (-1, 1))
    return [0.0 if share == 0 else low, 1.0 if share == 1 else high]


def _resampled(function: Callable[[NDArray[np.int64]], float], count: int) -> Floats:
    chance = np.random.RandomState(0)
    weights = (np.bincount(chance.randint(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    return np.array([value for each in weights if math.isfinite(value := function(each))])


def _bootstrap_variance(function: Callable[[NDArray[np.int64]], float], count: int) -> float:
    values = _resampled(function, count)
    return float(values.var()) if len(values) else 0.0


@cache
def _t(freedom: int) -> float:
    """The 97.5% quantile of Student's t. With t = sqrt(df) tan(a), the angle's density is cos(a) ** (df - 1)."""
    freedom = min(max(freedom, 1), 10_000)
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
