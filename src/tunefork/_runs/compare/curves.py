"""Two runs' logs, step by step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunefork._runs.compare.reading import Line
from tunefork._runs.compare.tolerances import CurveTolerance, Tolerances

Pair = tuple[Line, Line]

CURVES = {"loss": "loss", "grad_norm": "gradient norm"}
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Departure:
    """One way in which two runs disagree, and the step where it begins if it has one."""

    reason: str
    step: int | None = None


def relative_gap(a: float, b: float, floor: float = 0) -> float:
    """Positive when `b` is the greater; swapping the runs changes only the sign."""
    return 0.0 if a == b else (b - a) / max((abs(a) + abs(b)) / 2, floor)


def measure_gaps(pairs: Sequence[Pair], curves: Mapping[str, CurveTolerance]) -> list[dict[str, Any]]:
    def measure(a: float | None, b: float | None, floor: float) -> dict[str, float | None]:
        return {"a": a, "b": b, "gap": None if a is None or b is None else relative_gap(a, b, floor)}

    return [
        {"step": a.step}
        | {name: measure(getattr(a, name), getattr(b, name), limits.floor) for name, limits in curves.items()}
        for a, b in pairs
    ]


def unlike_steps(pairs: Sequence[Pair], tolerances: Tolerances) -> Iterator[Departure]:
    """What rounding cannot touch: a step's records, its learning rate, and whether it was taken."""
    for a, b in pairs:
        if (a.tokens, a.trained_tokens) != (b.tokens, b.trained_tokens):
            counts = f"{a.tokens} tokens ({a.trained_tokens} trained) against {b.tokens} ({b.trained_tokens})"
            yield Departure(f"Step {a.step} has other records or completions: {counts}.", a.step)
            break
    for a, b in pairs:
        if abs(relative_gap(a.lr or 0, b.lr or 0)) > tolerances.lr:
            yield Departure(f"The learning rate at step {a.step} is {a.lr} against {b.lr}.", a.step)
            break
    for a, b in pairs:
        if a.skipped != b.skipped:
            yield Departure(f"Only {'A' if a.skipped else 'B'} skipped step {a.step}.", a.step)
            break


def point_departures(rows: Sequence[Mapping[str, Any]], name: str, label: str, limit: float) -> Iterator[Departure]:
    """The first step at which the curve `name` is out of tolerance, if any is."""
    for row in rows:
        step, a, b, gap = row["step"], row[name]["a"], row[name]["b"], row[name]["gap"]
        if (a is None) != (b is None):
            yield Departure(f"The {label} at step {step} is not finite in {'A' if a is None else 'B'} alone.", step)
            return
        if gap is not None and abs(gap) > limit:
            sizes = f"{a:.6g} against {b:.6g}: a gap of {abs(gap):.2g}, where {limit:g} is allowed"
            yield Departure(f"The {label} at step {step} is {sizes}.", step)
            return


def measure_drift(rows: Sequence[Mapping[str, Any]], name: str, limits: CurveTolerance) -> dict[str, Any] | None:
    """The mean signed gap. Rounding falls on both sides and averages out; a bias does not."""
    rows = [row for row in rows if row[name]["gap"] is not None]
    if not rows:
        return None
    gaps = np.array([row[name]["gap"] for row in rows])
    scatter = max(limits.noise, _STANDARD_ERRORS * float(gaps.std()))
    mean, limit = float(gaps.mean()), limits.bias + scatter / math.sqrt(len(gaps))
    since = None
    if abs(mean) > limit:
        # The drift begins where the sum of what each step has beyond the allowed bias is at its lowest.
        excess = np.cumsum([0, *(gaps * np.sign(mean) - limits.bias)])
        since = rows[int(excess.argmin())]["step"]
    return {"mean_gap": mean, "limit": limit, "since": since}


def drift_departures(drift: Mapping[str, Any] | None, label: str) -> Iterator[Departure]:
    if drift and (step := drift["since"]) is not None:
        side = "above" if drift["mean_gap"] > 0 else "below"
        sizes = f"a mean gap of {abs(drift['mean_gap']):.2g}, where {drift['limit']:.2g} is allowed"
        yield Departure(f"B's {label} drifts {side} A's from step {step}: {sizes}.", step)
