"""Judging whether two runs agree, by their logs and their final weights.

The tolerances were set on 24 short CPU runs of a two-layer Llama, each repeated with other micro-batches, `--plain`
and half precision. The widest gaps in fp32 / fp16 / bf16 were: loss 2.2e-7 / 2.3e-4 / 2.4e-3, its drift 1.1e-7 /
9.1e-5 / 1.2e-3, gradient norm 4.4e-7 / 1.5e-3 / 0.013, its drift 1.1e-7 / 4.7e-4 / 4.3e-3, weights 9.9e-6 / 0.044 /
0.12, and update norm 5.1e-8 / 3.0e-4 / 1.9e-3.

The limits are well above those gaps, because larger models round more: two bf16 steps of SmolLM2-135M differ by 2.6e-3
in loss and 0.023 in gradient norm. They still catch a 1% bias in the loss, 10% more learning rate and another seed. The
limit on the weights is wide in half precision, because Adam's first steps follow each gradient's sign, and rounding
flips the signs of small gradients.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from tunefork._config import HardwareSettings
from tunefork._config.settings import ParallelSettings, PrecisionName
from tunefork._runs.reading import Line, StoredRun, read_run, refusing_damage


@dataclass(frozen=True)
class CurveTolerance:
    """Limits on the relative gaps between two curves."""

    point: float
    """For any one step."""
    bias: float
    """For the mean of many steps: weights rounded once shift every step alike."""
    noise: float
    """The least scatter to allow for, since a few steps cannot show their own."""
    floor: float
    """Gaps are relative to at least this: rounding does not shrink with a figure that nears zero."""


@dataclass(frozen=True)
class Tolerances:
    precision: PrecisionName
    loss: CurveTolerance
    grad_norm: CurveTolerance
    weights: float
    update_norm: float
    lr: float = 1e-9


_FINEST_FIRST = (
    Tolerances(
        "fp32",
        loss=CurveTolerance(point=1e-4, bias=1e-5, noise=2e-5, floor=0.5),
        grad_norm=CurveTolerance(point=2e-3, bias=2e-4, noise=4e-4, floor=0.1),
        weights=0.01,
        update_norm=0.001,
    ),
    Tolerances(
        "fp16",
        loss=CurveTolerance(point=5e-3, bias=1e-3, noise=2e-3, floor=0.5),
        grad_norm=CurveTolerance(point=0.05, bias=0.01, noise=0.02, floor=0.1),
        weights=0.25,
        update_norm=0.01,
    ),
    Tolerances(
        "bf16",
        loss=CurveTolerance(point=0.02, bias=3e-3, noise=5e-3, floor=0.5),
        grad_norm=CurveTolerance(point=0.15, bias=0.03, noise=0.05, floor=0.1),
        weights=0.5,
        update_norm=0.03,
    ),
)


def coarser_tolerances(a: PrecisionName, b: PrecisionName) -> Tolerances:
    return next(each for each in reversed(_FINEST_FIRST) if each.precision in (a, b))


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


class _SavedWeights:
    """Read one tensor at a time, since two whole models need not fit in memory."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run.folder.path
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        with refusing_damage(self._run, "the model"):
            for file in sorted(run.folder.model_path.glob("*.safetensors")):
                with safe_open(file, "numpy") as shard:
                    for name in shard.keys():  # noqa: SIM118 (a shard is no dict)
                        self._note(name, file, shard.get_slice(name))
            if not self.shapes:
                raise ValueError("it holds no weights")

    def _note(self, name: str, file: Path, header: Any) -> None:
        if header.get_dtype() == "BF16":
            raise ValueError(f"{name} is stored in bf16, and a run saves fp32")
        self._files[name], self.shapes[name] = file, header.get_shape()

    def __getitem__(self, name: str) -> np.ndarray:
        with refusing_damage(self._run, "the model"), safe_open(self._files[name], "numpy") as shard:
            return shard.get_tensor(name).astype(np.float32, copy=False)


def measure_weights(a: StoredRun, b: StoredRun) -> dict[str, Any]:
    """`distance` and `gap` are None where the tensors do not match or are not finite."""
    ours, theirs = _SavedWeights(a), _SavedWeights(b)
    names = sorted(ours.shapes.keys() | theirs.shapes.keys())
    unmatched = [name for name in names if ours.shapes.get(name) != theirs.shapes.get(name)]
    norms = [run.record.update_norm for run in (a, b) if run.record.update_norm is not None]
    scale = max(norms or [_longest_likely_update(run, ours) for run in (a, b)])
    measured = {
        "unmatched": unmatched,
        "distance": None,
        "gap": None,
        "farthest": None,
        "relative_to": "update_norm" if norms else "learning_rates",
        "update_norm_gap": relative_gap(*norms) if len(norms) == 2 else None,
    }
    if unmatched:
        return measured
    with np.errstate(invalid="ignore", over="ignore"):
        squares = {name: float(np.square(ours[name] - theirs[name]).sum(dtype=np.float64)) for name in names}
    distance = math.sqrt(sum(squares.values()))
    if not math.isfinite(distance):
        return measured
    if not distance:
        return measured | {"distance": 0.0, "gap": 0.0}
    farthest = max(squares, key=squares.__getitem__)
    return measured | {"distance": distance, "gap": distance / scale if scale else None, "farthest": farthest}


def _longest_likely_update(run: StoredRun, weights: _SavedWeights) -> float:
    """Adam moves a weight by about the learning rate at most, in each step."""
    count = sum(map(math.prod, weights.shapes.values()))
    return math.sqrt(count) * sum(line.lr or 0 for line in run.steps)


def weight_departures(weights: Mapping[str, Any], tolerances: Tolerances) -> Iterator[Departure]:
    if unmatched := weights["unmatched"]:
        yield Departure(f"The runs saved other tensors: {len(unmatched):,} do not match, such as {unmatched[0]}.")
    elif weights["distance"] is None:
        yield Departure("Some final weights are not finite.")
    elif weights["gap"] is None:
        yield Departure("The final weights differ, though neither run moved them.")
    elif weights["gap"] > tolerances.weights:
        sizes = f"{weights['gap']:.2g} of the update, where {tolerances.weights:g} is allowed"
        yield Departure(f"The final weights differ by {sizes}; most of all in {weights['farthest']}.")
    # Rounding turns an Adam update far more than it stretches it, so the length is the sharper test.
    if abs(stretch := weights["update_norm_gap"] or 0) > tolerances.update_norm:
        sizes = f"a gap of {abs(stretch):.2g}, where {tolerances.update_norm:g} is allowed"
        yield Departure(f"B moved the weights {'farther' if stretch > 0 else 'less far'} than A: {sizes}.")


def compare_runs(a: Path, b: Path) -> dict[str, Any]:
    """Whether the runs in two folders agree, with the figures that decide it. Ready for JSON."""
    first, second = read_run(a), read_run(b)
    tolerances = coarser_tolerances(first.record.precision, second.record.precision)
    limits = {"loss": tolerances.loss, "grad_norm": tolerances.grad_norm}
    pairs = list(zip(first.steps, second.steps, strict=False))

    steps = measure_gaps(pairs, limits)
    evaluations = measure_gaps(_common_evaluations(first, second), {"loss": tolerances.loss})
    drift = {name: measure_drift(steps, name, limits[name]) for name in CURVES}
    weights = measure_weights(first, second) if first.is_finished and second.is_finished else None

    departures = [*_unlike_runs(first, second), *unlike_steps(pairs, tolerances)]
    for name, label in CURVES.items():
        departures += point_departures(steps, name, label, limits[name].point)
        departures += drift_departures(drift[name], label)
    departures += point_departures(evaluations, "loss", "evaluation loss", tolerances.loss.point)
    if weights:
        departures += weight_departures(weights, tolerances)
    departures.sort(key=lambda departure: (departure.step is None, departure.step))

    runs = {"a": first, "b": second}
    return {
        "agree": not departures,
        "first_departure": departures[0].step if departures else None,
        "reasons": [departure.reason for departure in departures],
        "runs": {side: _describe(run) for side, run in runs.items()},
        "tolerances": asdict(tolerances),
        "steps": steps,
        "evaluations": evaluations,
        "drift": drift,
        "weights": weights,
        "tokens_per_second": {side: _tokens_per_second(run) for side, run in runs.items()},
        "peak_memory_bytes": {side: _peak_memory(run) for side, run in runs.items()},
        "settings": _differing_settings(first, second),
    }


def _common_evaluations(a: StoredRun, b: StoredRun) -> list[Pair]:
    # Losses on different held-out records say nothing about the training.
    if a.record.eval_data != b.record.eval_data:
        return []
    return [(a.evaluations[step], b.evaluations[step]) for step in sorted(a.evaluations.keys() & b.evaluations.keys())]


def _unlike_runs(a: StoredRun, b: StoredRun) -> Iterator[Departure]:
    for side, run in (("A", a), ("B", b)):
        if not run.is_finished:
            yield Departure(f"{side} did not finish: its status is {run.record.status}.")
    if a.record.method != b.record.method:
        yield Departure(f"The methods differ: {a.record.method} against {b.record.method}.")
    if a.record.data != b.record.data:
        yield Departure("The data's fingerprints differ: other records, or another template, tokenizer or length.")
    if len(a.steps) != len(b.steps):
        first_unmatched = min(len(a.steps), len(b.steps)) + 1
        yield Departure(f"The runs differ in length: {len(a.steps):,} steps against {len(b.steps):,}.", first_unmatched)


def _describe(run: StoredRun) -> dict[str, Any]:
    facts = run.record.model_dump(include={"status", "precision", "device", "update_norm"})
    return {"path": str(run.folder.path), "steps": len(run.steps), **facts}


def _tokens_per_second(run: StoredRun) -> float | None:
    seconds = sum(line.seconds for line in run.steps)
    return sum(line.tokens or 0 for line in run.steps) / seconds if seconds else None


def _peak_memory(run: StoredRun) -> int | None:
    peaks = [line.peak_memory_bytes for line in (*run.steps, *run.evaluations.values())]
    return max((peak for peak in peaks if peak is not None), default=None)


def _differing_settings(a: StoredRun, b: StoredRun) -> list[dict[str, Any]]:
    ours, theirs = _circumstances(a), _circumstances(b)
    return [
        {"name": name, "a": ours.get(name), "b": theirs.get(name), "hardware": _is_hardware(name)}
        for name in ours | theirs
        if name != "out" and ours.get(name) != theirs.get(name)
    ]


def _circumstances(run: StoredRun) -> dict[str, Any]:
    """The settings, with what `auto` came to and what the run ran on."""
    return {
        **run.settings,
        "precision": run.record.precision,
        **{f"device.{name}": value for name, value in run.record.device.items()},
        **{f"versions.{name}": value for name, value in run.record.versions.items()},
    }


def _is_hardware(name: str) -> bool:
    return name.partition(".")[0] in {
        *HardwareSettings.model_fields,
        *ParallelSettings.model_fields,
        "versions",
        "workers",
    }
