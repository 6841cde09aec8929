"""What the runs' files say of them, with a column for each run."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunefork._runs.report import formats
from tunefork._runs.report.reading import ShownRun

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
    return {name: [formats.value(each[name]) if name in each else _ABSENT for each in columns] for name in names}


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}
