"""The report's figures and tables, formatted for a person to read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from tunefork._runs.report.reading import ShownRun, Stretch


def figure(number: float, digits: int = 4) -> str:
    if 1000 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    if number and not 1e-3 <= abs(number) < 1000:
        mantissa, exponent = f"{number:.{digits - 1}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{number:.{digits}g}"


def compact(number: float) -> str:
    """Short enough for an axis."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(number) < 1000 * size:
            return f"{number / size:g}{suffix}"
    return figure(number, digits=6)


def percent(share: float) -> str:
    return f"{figure(100 * share, digits=3)}%"


def memory(size: float) -> str:
    return f"{figure(size / 1e9, digits=3)} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def value(content: Any) -> str:
    """Anything that a run's files can hold."""
    if content is None:
        return "unset"
    if isinstance(content, bool):
        return "yes" if content else "no"
    if isinstance(content, int):
        return f"{content:,}"
    if isinstance(content, float):
        return f"{content:.6g}"
    if isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str, skipkeys=True)
    return str(content)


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
    notes = [f"of {value(planned)}"] * bool(planned) + [f"{skipped:,} skipped"] * bool(skipped)
    yield Figure("Steps", f"{run.train.steps.max(initial=0):,.0f}", ", ".join(notes))
    if loss := run.train["loss"].known():
        latest = loss.values[-max(1, int(len(loss) * _LATEST_SHARE)) :]
        note = f"mean of the last {len(latest):,}" if len(latest) > 1 else f"at step {loss.steps[-1]:,.0f}"
        yield Figure("Training loss", figure(latest.mean()), note)
    metrics = [name for name in run.held_out.names if name.startswith("metric/")]
    for name in ("reward" if "reward" in run.held_out.names else "loss", *metrics):
        if held := run.held_out[name].known():
            # With --patience, the run's model may be an earlier one.
            is_of_model = (held.steps == run.record.model_step) & (run.record.status == "finished")
            at = int(is_of_model.argmax()) if is_of_model.any() else -1
            note = f"at step {held.steps[at]:,.0f}" + f", from {figure(held.values[0])}" * (len(held) > 1)
            yield Figure(f"Held-out {name.removeprefix('metric/')}", figure(held.values[at]), note)


def _costs(run: ShownRun) -> Iterator[Figure]:
    tokens, seconds = (run.train[name].known().values.sum() for name in ("tokens", "seconds"))
    if tokens > 0 and seconds > 0:
        yield Figure("Tokens a second", figure(tokens / seconds, digits=3), f"{tokens:,.0f} in all")
    if seconds > 0:
        evaluating = run.held_out["seconds"].known().values.sum()
        note = f"and {duration(evaluating)} evaluating" if evaluating else ""
        yield Figure("Training time", duration(seconds), note)
    peaks = np.concatenate([log["peak_memory_bytes"].known().values for log in (run.train, run.held_out)])
    if peaks.size:
        yield Figure("Peak memory", memory(peaks.max()))


Table = dict[str, list[str]]

_ABSENT = "\N{EN DASH}"


def differing_settings(runs: Sequence[ShownRun]) -> Table:
    """With what `auto` came to, since equal settings can hide unequal hardware."""
    circumstances = [
        run.settings
        | {"method": run.record.method, "precision": run.record.precision}
        | _prefixed("device.", run.record.device)
        | _prefixed("versions.", run.record.versions)
        for run in runs
    ]
    return {
        name: cells
        for name, cells in _side_by_side(circumstances).items()
        if name != "out" and any(each.get(name) != circumstances[0].get(name) for each in circumstances)
    }


def facts(runs: Sequence[ShownRun]) -> dict[str, Table]:
    records = [run.record for run in runs]
    columns: dict[str, Sequence[Mapping[str, Any]]] = {
        "Settings": [run.settings for run in runs],
        "Data": [record.data or {} for record in records],
        "Held-out data": [record.eval_data or {} for record in records],
        "Hardware": [record.device | record.layout for record in records],
        "Versions": [record.versions for record in records],
    }
    return {title: table for title, each in columns.items() if (table := _side_by_side(each))}


def _side_by_side(columns: Sequence[Mapping[str, Any]]) -> Table:
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [value(each[name]) if name in each else _ABSENT for each in columns] for name in names}


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}
