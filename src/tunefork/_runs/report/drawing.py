"""Drawing a chart as SVG: its axes, lines and bands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tunefork._runs.report import summary as formats
from tunefork._runs.report.reading import Series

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


Stroke = Literal["plain", "raw", "smoothed", "held-out", "limit"]
Axis = Literal["fitted", "from zero", "log if wide"]

_MAX_DOTS = 40
_WIDE_RATIO = 100


@dataclass(frozen=True)
class Curve:
    run: int | None
    """The run's place on the page, which gives the colour."""
    stroke: Stroke
    series: Series


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Line:
    run: int | None
    stroke: Stroke
    path: str
    dots: list[Mark]


@dataclass(frozen=True)
class Chart:
    title: str
    is_log: bool
    lines: list[Line]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    skips: list[float]
    departure: float | None

    @property
    def strokes(self) -> list[Stroke]:
        return list(dict.fromkeys(line.stroke for line in self.lines))


def draw(
    title: str,
    curves: Sequence[Curve],
    last_step: float,
    axis: Axis = "fitted",
    label: Callable[[float], str] = formats.compact,
    skipped: Sequence[int] = (),
    departure: int | None = None,
) -> Chart | None:
    """None where no curve has a value: a reading that is absent is not drawn as zero."""
    curves = [Curve(curve.run, curve.stroke, curve.series.thinned()) for curve in curves if curve.series.known()]
    if not curves:
        return None
    across = step_scale(max(last_step, departure or 0))
    up = _value_scale(np.concatenate([curve.series.known().values for curve in curves]), axis)
    return Chart(
        title=title,
        is_log=up.is_log,
        lines=[_line(curve, across, up, label) for curve in curves],
        x_ticks=[
            Mark(x, 100, formats.compact(step)) for step, x in zip(across.ticks, _x(across, across.ticks), strict=True)
        ],
        y_ticks=[Mark(0, y, label(tick)) for tick, y in zip(up.ticks, _y(up, up.ticks), strict=True)],
        skips=sorted({round(x, 1) for x in _x(across, skipped)}),
        departure=None if departure is None else _x(across, [departure])[0],
    )


def _value_scale(values: np.ndarray, axis: Axis) -> Scale:
    low, high = float(values.min()), float(values.max())
    if axis == "log if wide" and low > 1e-100 and high > _WIDE_RATIO * low:
        return log_scale(low, high)
    return linear_scale(min(low, 0) if axis == "from zero" else low, high)


def _line(curve: Curve, across: Scale, up: Scale, label: Callable[[float], str]) -> Line:
    known = curve.series.known()
    points = list(zip(_x(across, known.steps), _y(up, known.values), strict=True))
    begins = np.diff(np.flatnonzero(np.isfinite(curve.series.values)), prepend=-2) > 1
    # "h0" gives a point between two gaps a length, without which it would not be painted.
    path = "".join(f"M{x:g} {y:g}h0" if new else f"L{x:g} {y:g}" for (x, y), new in zip(points, begins, strict=True))
    has_dots = len(known) == 1 or (curve.stroke == "held-out" and len(known) <= _MAX_DOTS)
    dots = zip(points, known.steps, known.values, strict=True) if has_dots else ()
    marks = [Mark(x, y, f"step {step:,.0f}: {label(value)}") for (x, y), step, value in dots]
    return Line(curve.run, curve.stroke, path, marks)


def _x(scale: Scale, steps: Sequence[float] | np.ndarray) -> list[float]:
    return (100 * scale.share(np.asarray(steps, dtype=float))).round(2).tolist()


def _y(scale: Scale, values: Sequence[float] | np.ndarray) -> list[float]:
    return (100 - 100 * scale.share(np.asarray(values, dtype=float))).round(2).tolist()
