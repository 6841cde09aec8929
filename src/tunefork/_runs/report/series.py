"""A metric over the steps, and the two ways in which a long one is made drawable."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np

_BUCKETS = 400
_SMOOTHING_REACH = 1 / 25
# Past any real figure, and small enough that sums and ranges cannot overflow.
_LARGEST = 1e100


def is_number(value: Any) -> bool:
    return type(value) in (float, int) and -_LARGEST < value < _LARGEST


@dataclass(frozen=True)
class Series:
    """A value is NaN where the step has none."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, which: np.ndarray) -> "Series":
        return Series(self.steps[which], self.values[which])

    def known(self) -> "Series":
        return self[np.isfinite(self.values)]

    def thinned(self) -> "Series":
        """Both ends, and the lowest and highest of each stretch of steps, so that no spike is lost."""
        if len(self) <= 2 * _BUCKETS:
            return self
        width = -(-len(self) // _BUCKETS)
        buckets = np.pad(self.values, (0, -len(self) % width), constant_values=np.nan).reshape(-1, width)
        starts, missing = np.arange(0, len(self), width), np.isnan(buckets)
        lowest = starts + np.where(missing, np.inf, buckets).argmin(axis=1)
        highest = starts + np.where(missing, -np.inf, buckets).argmax(axis=1)
        return self[np.array(sorted({0, len(self) - 1, *lowest.tolist(), *highest.tolist()}))]

    def smoothed(self) -> "Series":
        """A centred, weighted mean of at least one known value. Unlike a running mean it does not lag."""
        known = self.known()
        starts = np.arange(0, len(known), -(-len(known) // _BUCKETS))
        counts = np.diff(starts, append=len(known))
        reach = max(2, round(len(starts) * _SMOOTHING_REACH))
        weights = np.hanning(2 * reach + 3)[1:-1]
        sums, shares = (np.convolve(each, weights) for each in (np.add.reduceat(known.values, starts), counts))
        return Series(np.add.reduceat(known.steps, starts) / counts, (sums / shares)[reach:-reach])


class Log:
    """The lines of one split of metrics.jsonl, by column."""

    def __init__(self, lines: list[dict[str, Any]]) -> None:
        self._lines = lines
        self._columns: dict[str, Series] = {}
        self.steps = np.array([line["step"] for line in lines], dtype=float)
        self.names = dict.fromkeys(chain.from_iterable(lines))

    def __getitem__(self, name: str) -> Series:
        """The steps that log `name`. One that logs null is kept, as a gap."""
        if name not in self._columns:
            self._columns[name] = self._column(name)
        return self._columns[name]

    def _column(self, name: str) -> Series:
        values = [line[name] for line in self._lines if name in line]
        if len(values) == len(self._lines):
            return Series(self.steps, _numbers(values))
        return Series(self.steps[[name in line for line in self._lines]], _numbers(values))

    def rate(self, name: str) -> Series:
        """`name` a second, at each step that has both."""
        amount, seconds = self[name], self["seconds"]
        steps, ours, theirs = np.intersect1d(amount.steps, seconds.steps, return_indices=True)
        return Series(steps, amount.values[ours] / np.where(seconds.values > 0, seconds.values, np.nan)[theirs])

    @cached_property
    def skipped_steps(self) -> list[int]:
        return [line["step"] for line in self._lines if line.get("skipped")]

    def phase_seconds(self) -> dict[str, float]:
        timed = [phases for line in self._lines if isinstance(phases := line.get("phases"), dict)]
        return {
            name: float(np.nansum(_numbers([phases.get(name, 0) for phases in timed])))
            for name in dict.fromkeys(chain.from_iterable(timed))
        }


def _numbers(values: list[Any]) -> np.ndarray:
    # The usual column needs no look at each value. Only an integer past any float's range overflows.
    if set(map(type, values)) <= {float, int, NoneType}:
        with suppress(OverflowError):
            numbers = np.array(values, dtype=float)
            return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)
    return np.array([value if is_number(value) else np.nan for value in values], dtype=float)
