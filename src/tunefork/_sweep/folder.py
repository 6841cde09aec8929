"""A sweep's folder: its points' runs, sweep.json and one report."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunefork._config import DataSettings, HardwareSettings, LaunchSettings, TrainSettings, flag
from tunefork._config.reading import ConfigFile, read_settings, refuse_unknown
from tunefork._config.settings import FUNCTION_SETTINGS
from tunefork._core.cleanup import cleaning_up
from tunefork._core.errors import RefusedError
from tunefork._core.files import sole_writer
from tunefork._core.streams import forgiving
from tunefork._core.terminal import say, warn
from tunefork._data.splitting import TooFewRecordsError
from tunefork._distributed.launch import is_launched_outside
from tunefork._job.inputs import Input, Inputs
from tunefork._job.job import open_job
from tunefork._job.tokenised import TokenisedJob, tokenise_for_training
from tunefork._objectives.methods import find_method, refuse_incompatible
from tunefork._runs.folder import REPORT, SWEEP, Run, holds_run, read_sweep
from tunefork._runs.migration import FORMAT
from tunefork._runs.outputs import OutputFolder
from tunefork._runs.report import write_report
from tunefork._sweep.points import Grid, best_of, folder_name, measure_of, outcome_of, points_of, read_grid, with_noise

_HARDWARE = {*HardwareSettings.model_fields, *LaunchSettings.model_fields, "workers", "reward_timeout"}
# Points that differ in none of these read the same files, and hold out the same tokens.
_DECIDE_INPUTS = {*DataSettings.model_fields, *FUNCTION_SETTINGS, "teacher", "teacher_revision", "max_new_tokens"}
_DECIDE_INPUTS -= {"batch_size"}
_HELD_OUT_SHARE = 0.1


def resume_sweep(folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Goes on with the sweep's latest grid. Only the hardware may be `given` anew."""
    refuse_unknown(_HARDWARE, given, " for a sweep")
    stored = read_sweep(folder)
    grid: dict[str, list[Any]] = {}
    for name, value in (each for point in stored["points"] for each in point["settings"].items()):
        if value not in grid.setdefault(name, []):
            grid[name].append(value)
    return run_sweep(stored["method"], grid, {**stored["request"], **given, "out": folder}, None)


@forgiving("stdout", "stderr")
def run_sweep(method: str, grid: Grid, given: Mapping[str, Any], config: ConfigFile | None) -> dict[str, Any]:
    """Returns what sweep.json holds."""
    asked = {**(config.settings if config else {}), **given}
    if asked.get("eval_data") or asked.get("eval_share") or not asked.get("out"):
        return _sweep(method, grid, given, config)
    folder = Path(asked["out"]).expanduser()
    if not asked.get("overwrite") and (folder / SWEEP).is_file():  # A sweep that goes on keeps its own choice.
        return _sweep(method, grid, {**given, "eval_share": read_sweep(folder)["settings"].get("eval_share")}, config)
    # On its training data, the point that overfits most would win.
    say(f"The points are judged on {_HELD_OUT_SHARE:.0%} of the records, which they do not train on (--eval-share).")
    try:
        return _sweep(method, grid, {**given, "eval_share": _HELD_OUT_SHARE}, config)
    except TooFewRecordsError:
        say("There is only one record, so the points are judged by how well they learn that one.")
        return _sweep(method, grid, given, config)


def _sweep(method: str, grid: Grid, given: Mapping[str, Any], config: ConfigFile | None) -> dict[str, Any]:
    axes = read_grid(grid, find_method(method).settings)
    if twice := axes.keys() & given.keys():
        raise RefusedError(f"{flag(min(twice))} is given both in --grid and outside it. Keep one.")
    first = read_settings(find_method(method).settings, {**given, **points_of(axes)[0]}, config)
    goes_on = first.out and not first.overwrite and (first.out / SWEEP).is_file()
    earlier = read_sweep(first.out) if first.out and goes_on else {}
    kept = _kept_settings(earlier, first, axes)
    points = [read_settings(type(first), {**given, **kept, **values}, config) for values in points_of(axes)]
    for point in points:
        refuse_incompatible(method, point)
    if first.out is None or first.dry_run or first.nodes > 1 or is_launched_outside():
        raise RefusedError("A sweep needs --out DIR, and runs on one host, without --dry-run, torchrun or srun.")
    folder, varied = first.out, [point.model_dump(mode="json", include=set(axes)) for point in points]
    by_name = {folder_name(values): (point, values) for point, values in zip(points, varied, strict=True)}
    if len(by_name) < len(points):
        raise RefusedError("--grid gives one point twice, or two whose names are the same.")
    measure = measure_of(find_method(method), first, axes)

    # Bad data is refused once, and every point then finds its tokens in the cache.
    jobs = _open_distinct_jobs(method, points)
    unlike = _why_unlike_held_out(jobs, measure, axes) or _why_unlike_splits(
        jobs, [folder / name for name in by_name if earlier]
    )
    if unlike and not by_name.keys() <= {each["name"] for each in earlier.get("points", ())}:
        raise RefusedError(unlike)
    if unlike:  # The points of a stored sweep may still finish.
        warn(f"The sweep names no best point. {unlike}")
    settings = jobs[0].settings.model_dump(
        mode="json", exclude={"out", *_HARDWARE, *axes, *kept}, exclude_defaults=True
    )
    inputs = [each for job in jobs for each in job.inputs().items]
    sweep: dict[str, Any] = {
        "format": FORMAT,
        "method": method,
        # What all points share, which a later command must match.
        "settings": settings | {name: earlier["settings"][name] for name in kept if name in earlier["settings"]},
        "kept": kept,
        # What `resume` gives again.
        "request": first.model_dump(mode="json", exclude={"out", *axes}, exclude_unset=True),
    }
    output, failures = OutputFolder(folder, "sweep"), dict[str, str | None]()

    def record() -> dict[str, Any]:
        outcomes = [
            {"name": name, "settings": values}
            | (_unless_on(inputs, folder / name) or outcome_of(folder / name, measure, failures.get(name)))
            for name, (_, values) in by_name.items()
        ]
        best = None if unlike else best_of(outcomes)
        result = sweep | {"points": with_noise(outcomes, best, folder), "best": best}
        with output.writing(SWEEP) as partial:
            partial.write_text(json.dumps(result, indent=2) + "\n")
        if runs := [folder / name for name in by_name if holds_run(folder / name)]:
            write_report(runs, folder / REPORT)
        if result["best"]:
            output.drop_replaced()
        return result | {"out": str(folder)}

    def on_end(point: TrainSettings, failure: str | None) -> None:
        assert point.out is not None
        failures[point.out.name] = failure
        record()

    from tunefork._sweep.running import run_points

    with sole_writer(folder):
        sweep["inputs"] = _take_folder(output, sweep, inputs, list(by_name), first.overwrite).to_json()
        left = [each["name"] for each in record()["points"] if each["status"] not in ("finished", "diverged")]
        own = [by_name[name][0].model_copy(update={"out": folder / name, "overwrite": False}) for name in left]
        try:
            run_points(method, own, on_end)
        finally:
            result = record()
        if not any(holds_run(folder / name) for name in by_name) and output.restore_replaced():
            raise RefusedError(f"No point could start, so {folder} keeps its old sweep. {result['points'][0]['error']}")
    return result


def _kept_settings(earlier: Mapping[str, Any], point: TrainSettings, axes: Collection[str]) -> dict[str, Any]:
    """A stored sweep may spell out how its points ran. That holds for the settings which the user has not changed."""
    given = point.model_dump(mode="json", exclude_defaults=True)
    return {
        name: value
        for name, value in earlier.get("kept", {}).items()
        if name not in axes and given.get(name) in (None, earlier["settings"].get(name))
    }


def _why_unlike_splits(jobs: Sequence[TokenisedJob[TrainSettings]], folders: Sequence[Path]) -> str | None:
    """A point with a stored split may have other held-out records than a new point would get."""
    stored = [info for each in folders if holds_run(each) and (info := Run(each).info).get("split") is not None]
    now = {job.eval_data and (job.eval_data.fingerprint, job.data.fingerprint) for job in jobs}
    before = {
        (info["eval_data"]["fingerprint"], info["data"]["fingerprint"]) for info in stored if info.get("eval_data")
    }
    if len(stored) == len(folders) or before <= now:
        return None
    return "The earlier points were held out in another way than new ones would be. Begin a new sweep to rank them all."


def _why_unlike_held_out(
    jobs: Sequence[TokenisedJob[TrainSettings]], measure: str | None, axes: Iterable[str]
) -> str | None:
    """Scores on other records cannot be compared, nor can losses on other tokens."""

    def measured_on(job: TokenisedJob[TrainSettings]) -> object:
        held = job.metric_prompts or job.eval_data
        rows = held and tuple((part.name, np.unique(part.column("row")).tobytes()) for part in held.parts)
        return rows, held and measure == "loss" and held.counts.trained_tokens

    if len(set(map(measured_on, jobs))) == 1:
        return None
    names = " or ".join(flag(name) for name in axes if name in _DECIDE_INPUTS)
    return (
        f"{names} changes the held-out records or their tokens, so the points could not be ranked. "
        "Give one value, or give --eval-data, with an --eval-metric if the tokens differ."
    )


def _unless_on(inputs: Sequence[Input], point: Path) -> dict[str, Any] | None:
    """The outcome of a point whose inputs are not the sweep's, as when a file was edited while the sweep ran."""
    digests = {each.digest for each in inputs}
    for each in Inputs.from_json(Run(point).info["inputs"]).items if holds_run(point) else ():
        if each.digest and each.kind not in ("code", "images") and each.digest not in digests:
            error = f"{each} was not the sweep's when this point trained. Delete {point} to train the point again."
            return {"status": "failed", "error": error}
    return None


@cleaning_up()
def _open_distinct_jobs(method: str, points: Sequence[TrainSettings]) -> list[TokenisedJob[TrainSettings]]:
    distinct: dict[str, TrainSettings] = {}
    for point in points:
        distinct.setdefault(point.model_dump_json(include=_DECIDE_INPUTS), point)
    takes = find_method(method).takes_under
    return [tokenise_for_training(open_job(each, takes(each)), takes(each)) for each in distinct.values()]


def _take_folder(
    output: OutputFolder, sweep: Mapping[str, Any], inputs: Sequence[Input], names: Sequence[str], overwrite: bool
) -> Inputs:
    """The same sweep goes on, also with other points. Returns the inputs of all the points that it has had."""
    logs = [own for name in names for own in (f"{name}.log", f".{name}.yaml")]
    known = {(each.setting, each.kind, each.location): each for each in inputs}
    if overwrite or not (output.holds_output and (output.path / SWEEP).is_file()):
        output.refuse_unfit(Inputs(inputs).paths(), overwrite, [*names, *logs])
        output.set_aside()
    else:
        output.refuse_foreign_files([*names, *logs], in_parts=False)
        earlier = read_sweep(output.path)
        before = {(each.setting, each.kind, each.location): each for each in Inputs.from_json(earlier["inputs"]).items}
        stored, now = (each["settings"] | {"method": each["method"]} for each in (earlier, sweep))
        unlike = [f"differs in its {name}" for name in sorted({*stored, *now}) if stored.get(name) != now.get(name)]
        common = [key for key in known if key in before]
        changes = Inputs([known[key] for key in common]).changed_since(Inputs([before[key] for key in common]))
        # Until a point has finished, the user may fix a function that made the points fail.
        unlike += [
            f"had other inputs. {each} has changed" for each in changes if each.kind != "code" or earlier["best"]
        ]
        if unlike:
            raise RefusedError(
                f"{output.path} holds a sweep that {unlike[0]}. Choose another --out, or pass --overwrite."
            )
        known = before | known
    output.claim(SWEEP, REPORT, *logs, parts=names)
    return Inputs(list(known.values()))
