"""Every check of two runs, gathered into one result."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tunefork._config import HardwareSettings
from tunefork._config.settings import ParallelSettings
from tunefork._runs.compare.curves import (
    CURVES,
    Departure,
    Pair,
    drift_departures,
    measure_drift,
    measure_gaps,
    point_departures,
    unlike_steps,
)
from tunefork._runs.compare.reading import StoredRun, read_run
from tunefork._runs.compare.tolerances import coarser_tolerances
from tunefork._runs.compare.weights import measure_weights, weight_departures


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
    return name.partition(".")[0] in {*HardwareSettings.model_fields, *ParallelSettings.model_fields, "versions"}
