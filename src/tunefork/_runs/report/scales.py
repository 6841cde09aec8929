"""Axes: where a value falls, and which round values to mark."""

import math
from dataclasses import dataclass

import numpy as np

_INTERVALS = 6
# A range narrower than this share of its values is rounding, and is drawn flat.
_FLAT = 1e-4


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    def share(self, values: np.ndarray) -> np.ndarray:
        """From 0 at `low` to 1 at `high`."""
        if self.is_log:
            return np.log(values / self.low) / math.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)


def round_interval(span: float) -> float:
    """The least of 1, 2 and 5 times a power of ten that cuts `span` into few enough parts."""
    least = span / _INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least * (1 - 1e-9))


def linear_scale(low: float, high: float) -> Scale:
    size = max(abs(low), abs(high))
    if size < 1e-100:
        low, high = 0, 1
    elif high - low < _FLAT * size:
        low, high = low - size / 10, high + size / 10
    interval = round_interval(high - low)
    first, last = math.floor(low / interval + 1e-9), math.ceil(high / interval - 1e-9)
    return Scale(first * interval, last * interval, [count * interval for count in range(first, last + 1)])


def log_scale(low: float, high: float) -> Scale:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / _INTERVALS))
    return Scale(10.0**first, 10.0**last, [10.0**power for power in powers], is_log=True)


def step_scale(last: float) -> Scale:
    last = max(last, 1)
    interval = max(1, round(round_interval(last)))
    return Scale(0, last, list(range(0, int(last) + 1, interval)))
