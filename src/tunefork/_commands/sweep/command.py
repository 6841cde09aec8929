"""A sweep's folder: its points' runs, sweep.json and one report."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefork._commands.common.inputs import read_inputs_and_rewards
from tunefork._commands.common.readings import inherit_reading, open_sources
from tunefork._commands.sweep.grid import Grid, folder_name, points_of, read_grid
from tunefork._commands.sweep.results import best_of, outcome_of
from tunefork._config import HardwareSettings, LaunchSettings, TrainSettings, flag
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write, remove, sole_writer
from tunefork._core.streams import forgiving
from tunefork._core.terminal import warn
from tunefork._distributed.launch import is_launched_outside
from tunefork._objectives.methods import find_method, refuse_incompatible
from tunefork._runs.folder import FORMAT, REPORT, SWEEP, holds_run, refuse_if_live
from tunefork._runs.report import write_report

_MAY_CHANGE = {"out", *HardwareSettings.model_fields, *LaunchSettings.model_fields}


@forgiving("stdout", "stderr")
def run_sweep(
    method: str, grid: Grid, given: Mapping[str, Any], config: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """Gives what sweep.json holds."""
    axes = read_grid(grid, find_method(method).settings)
    if twice := axes.keys() & given.keys():
        raise RefusedError(f"{flag(min(twice))} is given both in --grid and outside it. Keep one.")
    points = [_point(method, {**given, **values}, config) for values in points_of(axes)]
    first = points[0]
    if first.out is None or first.dry_run or first.nodes > 1 or is_launched_outside():
        raise RefusedError("A sweep needs --out DIR, and runs on one host, without --dry-run, torchrun or srun.")
    folder, varied = first.out, [point.model_dump(mode="json", include=set(axes)) for point in points]
    by_name = {folder_name(values): (point, values) for point, values in zip(points, varied, strict=True)}
    if len(by_name) < len(points):
        raise RefusedError("--grid gives one point twice, or two whose names are the same.")
    if not (first.eval_data or first.eval_share):
        warn("Without --eval-share or --eval-data the runs are judged on their training data, so overfitting wins.")
    elif first.eval_share and "seed" in axes:
        warn("--seed also picks the --eval-share, so the points are judged on different records. Give --eval-data.")
    # Bad data is refused once, and every point finds the tokens in the cache.
    inputs, _ = read_inputs_and_rewards(first, takes := find_method(method).takes_under(first))

    shared = first.model_dump(mode="json", exclude=_MAY_CHANGE | axes.keys(), exclude_defaults=True)
    if "data" not in axes:
        shared["data's contents"] = [source.fingerprint() for source in open_sources(first, takes)]
        if len(ids := inputs.dataset.images["id"]):
            shared["images"] = int(ids.sum())
    failures: dict[str, str | None] = {}

    def record() -> dict[str, Any]:
        outcomes = [
            {"name": name, "settings": values, **outcome_of(folder / name, values, failures.get(name))}
            for name, (_, values) in by_name.items()
        ]
        result = {"format": FORMAT, "method": method, "settings": shared, "points": outcomes, "best": best_of(outcomes)}
        # Also those of an earlier grid, which --overwrite must know of.
        result["folders"] = sorted({*earlier_folders, *by_name})
        with atomic_write(folder / SWEEP) as partial:
            partial.write_text(json.dumps(result, indent=2) + "\n")
        if runs := [folder / name for name in by_name if holds_run(folder / name)]:
            write_report(runs, folder / REPORT)
        return result | {"out": str(folder)}

    def on_end(point: TrainSettings, failure: str | None) -> None:
        assert point.out is not None
        failures[point.out.name] = failure
        record()

    from tunefork._commands.sweep.running import run_points

    with sole_writer(folder):
        earlier_folders = _take_folder(folder, method, shared, list(by_name), first.overwrite)
        left = [each["name"] for each in record()["points"] if each["status"] not in ("finished", "diverged")]
        own = [by_name[name][0].model_copy(update={"out": folder / name, "overwrite": False}) for name in left]
        try:
            run_points(method, own, on_end)
        finally:
            result = record()
    return result


def _point(method: str, given: Mapping[str, Any], config: str | os.PathLike[str] | None) -> TrainSettings:
    settings = read_settings(find_method(method).settings, given, config)
    refuse_incompatible(method, settings)
    return inherit_reading(settings, find_method(method).takes_under(settings))


def _take_folder(folder: Path, method: str, shared: Mapping[str, Any], names: list[str], overwrite: bool) -> list[str]:
    """The same sweep goes on, also with other points. Gives the folders that it has had."""
    if folder.is_file() or holds_run(folder):
        raise RefusedError(f"{folder} is a file or a run. Choose another --out.")
    folder.mkdir(exist_ok=True)
    if not (folder / SWEEP).is_file():
        if taken := [name for name in (*names, REPORT) if (folder / name).exists()]:
            raise RefusedError(f"{folder} is no sweep, and a sweep would replace its {taken[0]}. Choose another --out.")
        return []
    earlier = json.loads((folder / SWEEP).read_bytes())
    if overwrite:
        for name in {*names, *(Path(name).name for name in earlier["folders"])}:
            if holds_run(folder / name):
                refuse_if_live(folder / name)
                remove(folder / name)
        return []
    stored = earlier["settings"] | {"method": earlier["method"]}
    now = {**shared, "method": method}
    if unlike := sorted(name for name in stored.keys() | now.keys() if stored.get(name) != now.get(name)):
        raise RefusedError(
            f"{folder} holds a sweep that differs in its {unlike[0]}. Choose another --out, or pass --overwrite."
        )
    return list(earlier["folders"])
