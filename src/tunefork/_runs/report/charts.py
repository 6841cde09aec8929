"""Which charts a page has, and what goes into each."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunefork._runs.compare import CURVES
from tunefork._runs.report import summary as formats
from tunefork._runs.report.drawing import Chart, Curve, draw
from tunefork._runs.report.reading import Log, Series, ShownRun

_MIN_TO_SMOOTH = 20
# What the loop logs for every method. Any other number is the method's own.
_COMMON = {
    *("step", "split", "loss", "grad_norm", "lr", "skipped", "records", "tokens", "trained_tokens", "computed_tokens"),
    *("seconds", "phases", "flops_per_second", "utilisation", "peak_memory_bytes", "peak_host_memory_bytes"),
    "sampled_tokens",
}


def learning_charts(runs: Sequence[ShownRun], departure: int | None) -> list[Chart]:
    chart = partial(draw, last_step=_last_step(runs), departure=departure)
    skipped = [step for run in runs for step in run.train.skipped_steps]
    own = dict.fromkeys(name for run in runs for name in run.train.names | run.held_out.names if name not in _COMMON)
    return _drawn(
        chart("Loss", _losses(runs), axis="log if wide", skipped=skipped),
        *(chart(name, _both_splits(runs, name)) for name in own),
        chart("Gradient norm", _noisy(run.train["grad_norm"] for run in runs), axis="log if wide", skipped=skipped),
        chart("Learning rate", _plain(run.train["lr"] for run in runs), axis="from zero"),
    )


def cost_charts(runs: Sequence[ShownRun]) -> list[Chart]:
    chart = partial(draw, last_step=_last_step(runs), axis="from zero")
    logs = [run.train for run in runs]
    return _drawn(
        chart("Tokens a second", _noisy(log.rate("tokens") for log in logs)),
        chart("Utilisation", _noisy(log["utilisation"] for log in logs), label=formats.percent),
        chart("Peak device memory, GB", _plain(_gigabytes(log, "peak_memory_bytes") for log in logs)),
        chart("Peak host memory, GB", _plain(_gigabytes(log, "peak_host_memory_bytes") for log in logs)),
    )


def gap_charts(comparison: Mapping[str, Any]) -> list[Chart]:
    """How far B is from A at each step, between the limits that `compare` allows."""
    rows = comparison["steps"]
    if not rows:
        return []
    steps = np.array([row["step"] for row in rows], dtype=float)

    def chart(name: str, label: str) -> Chart | None:
        limit = comparison["tolerances"][name]["point"]
        curves = [Curve(None, "plain", Series(steps, np.array([row[name]["gap"] for row in rows], dtype=float)))]
        curves += [Curve(None, "limit", Series(np.array([0, steps[-1]]), np.full(2, at))) for at in (-limit, limit)]
        return draw(f"Gap in {label}", curves, steps[-1], departure=comparison["first_departure"])

    return _drawn(*(chart(name, label) for name, label in CURVES.items()))


def _losses(runs: Sequence[ShownRun]) -> list[Curve]:
    """Where completions are rewarded, the held-out loss is minus the reward, which has its own chart."""
    alike = [(place, run) for place, run in enumerate(runs) if "reward" not in run.held_out.names]
    held_out = [Curve(place, "held-out", run.held_out["loss"]) for place, run in alike]
    return _noisy(run.train["loss"] for run in runs) + held_out


def _both_splits(runs: Sequence[ShownRun], name: str) -> list[Curve]:
    held_out = [Curve(place, "held-out", run.held_out[name]) for place, run in enumerate(runs)]
    return _noisy(run.train[name] for run in runs) + held_out


def _noisy(of_each_run: Iterable[Series]) -> list[Curve]:
    behind, in_front = [], []
    for place, series in enumerate(of_each_run):
        if len(series.known()) < _MIN_TO_SMOOTH:
            in_front.append(Curve(place, "plain", series))
        else:
            behind.append(Curve(place, "raw", series))
            in_front.append(Curve(place, "smoothed", series.smoothed()))
    return behind + in_front


def _plain(of_each_run: Iterable[Series]) -> list[Curve]:
    return [Curve(place, "plain", series) for place, series in enumerate(of_each_run)]


def _gigabytes(log: Log, name: str) -> Series:
    return Series(log[name].steps, log[name].values / 1e9)


def _last_step(runs: Sequence[ShownRun]) -> float:
    return max(float(log.steps.max(initial=0)) for run in runs for log in (run.train, run.held_out))


def _drawn(*charts: Chart | None) -> list[Chart]:
    return [chart for chart in charts if chart]
