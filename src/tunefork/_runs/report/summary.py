"""A run in a few figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from tunefork._runs.report import formats
from tunefork._runs.report.reading import ShownRun, Stretch

_LATEST_SHARE = 1 / 10
_LEAST_UNTIMED_SHARE = 0.005


@dataclass(frozen=True)
class Figure:
    label: str
    text: str
    note: str = ""


@dataclass(frozen=True)
class Summary:
    line: list[str]
    figures: list[Figure]


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    share: float


def summarise(run: ShownRun) -> Summary:
    # Base names only: a headline is what gets shown around.
    model, data = (_base_names(run.settings.get(name)) for name in ("model", "data"))
    line = [run.record.method, model, data, _hardware(run.record), run.record.precision]
    return Summary([part for part in line if part], [*_learning(run), *_costs(run)])


def phase_shares(run: ShownRun) -> list[Phase]:
    """Of the training steps' time. A phase named `outer/inner` is a part of `outer`."""
    phases = run.train.phase_seconds()
    timed = sum(seconds for name, seconds in phases.items() if "/" not in name)
    if timed <= 0:
        return []
    whole = max(timed, float(np.nansum(run.train["seconds"].values)))
    if whole - timed > _LEAST_UNTIMED_SHARE * whole:
        phases["between phases"] = whole - timed
    return [Phase(name, seconds, seconds / whole) for name, seconds in phases.items()]


def _base_names(setting: object) -> str:
    sources = setting if isinstance(setting, list) else [setting]
    return ", ".join(PurePath(source).name for source in sources if isinstance(source, str))


def _hardware(stretch: Stretch) -> str:
    name, count = stretch.device.get("name") or stretch.device.get("type", ""), stretch.device.get("count", 1)
    return str(name) if count == 1 else f"{count} \N{MULTIPLICATION SIGN} {name}"


def _learning(run: ShownRun) -> Iterator[Figure]:
    planned, skipped = run.settings.get("steps"), len(run.train.skipped_steps)
    notes = [f"of {formats.value(planned)}"] * bool(planned) + [f"{skipped:,} skipped"] * bool(skipped)
    yield Figure("Steps", f"{run.train.steps.max(initial=0):,.0f}", ", ".join(notes))
    if loss := run.train["loss"].known():
        latest = loss.values[-max(1, int(len(loss) * _LATEST_SHARE)) :]
        note = f"mean of the last {len(latest):,}" if len(latest) > 1 else f"at step {loss.steps[-1]:,.0f}"
        yield Figure("Training loss", formats.figure(latest.mean()), note)
    metrics = [name for name in run.held_out.names if name.startswith("metric/")]
    for name in ("reward" if "reward" in run.held_out.names else "loss", *metrics):
        if held := run.held_out[name].known():
            # With --patience, the run's model may be an earlier one.
            is_of_model = (held.steps == run.record.model_step) & (run.record.status == "finished")
            at = int(is_of_model.argmax()) if is_of_model.any() else -1
            note = f"at step {held.steps[at]:,.0f}" + f", from {formats.figure(held.values[0])}" * (len(held) > 1)
            yield Figure(f"Held-out {name.removeprefix('metric/')}", formats.figure(held.values[at]), note)


def _costs(run: ShownRun) -> Iterator[Figure]:
    tokens, seconds = (run.train[name].known().values.sum() for name in ("tokens", "seconds"))
    if tokens > 0 and seconds > 0:
        yield Figure("Tokens a second", formats.figure(tokens / seconds, digits=3), f"{tokens:,.0f} in all")
    if seconds > 0:
        evaluating = run.held_out["seconds"].known().values.sum()
        note = f"and {formats.duration(evaluating)} evaluating" if evaluating else ""
        yield Figure("Training time", formats.duration(seconds), note)
    peaks = np.concatenate([log["peak_memory_bytes"].known().values for log in (run.train, run.held_out)])
    if peaks.size:
        yield Figure("Peak memory", formats.memory(peaks.max()))
