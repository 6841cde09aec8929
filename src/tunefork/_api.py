"""The commands as Python functions. Each imports its job late, so that `--help` needs no torch."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from tunefork._config import SOURCE_SETTINGS, DataSettings, DoctorSettings, TrainSettings
from tunefork._config_reading import read_resumed_settings, read_settings
from tunefork._launch import is_first_rank, is_launched_outside, launch
from tunefork._run_folder import CONFIG, Run, open_run, refuse_if_live
from tunefork._terminal import say

FilePath = str | os.PathLike[str]
ConfigFile = FilePath | None

# Each probe has its own limit. This one ends ranks that never meet.
_SECONDS_FOR_COLLECTIVES = 900


@overload
def sft(*, dry_run: Literal[True], config: ConfigFile = None, **settings: Any) -> dict[str, Any]: ...
@overload
def sft(*, config: ConfigFile = None, **settings: Any) -> Run: ...
def sft(*, config: ConfigFile = None, **settings: Any) -> Run | dict[str, Any]:
    """Fine-tune a model on example replies. With `dry_run`, return the plan instead.

    Takes the options of `tunefork sft` as keywords, such as `model`, `data`, `out` and `batch_size`.
    `data` and `eval_data` may also be a list of dicts or a `datasets.Dataset`, or a list of several sources.
    Raises `RefusedError` for a request that cannot be served, and `RunFailedError` for a run that fails.
    """
    parsed = read_settings(TrainSettings, _with_records_on_disk(settings), config)
    if parsed.dry_run:
        from tunefork._jobs.dry_run import plan_run
        from tunefork._jobs.inputs import read_inputs

        return plan_run(parsed, read_inputs(parsed))
    return _train("sft", parsed, resume=False)


def resume(run: FilePath, **settings: Any) -> Run:
    """Go on from a run's last whole checkpoint. Takes the hardware options as keywords."""
    opened = open_run(Path(run).absolute())
    parsed = read_resumed_settings(opened.path / CONFIG, _with_records_on_disk(settings), is_launched_outside())
    if is_first_rank(parsed):
        refuse_if_live(opened.path)
    if opened.info["status"] == "finished":
        say("The run has already finished.")
        return opened
    return _train(opened.info["method"], parsed, resume=True)


def _train(method: str, settings: TrainSettings, resume: bool) -> Run:
    given = {**settings.model_dump(mode="json", exclude_unset=True), "overwrite": settings.overwrite}
    request = {"method": method, "settings": given, "resume": resume}
    return Run(launch("tunefork._jobs.entry:train_rank", request, settings, settings.device))


def _with_records_on_disk(settings: dict[str, Any]) -> dict[str, Any]:
    """Records in memory become a file, which other ranks and a resumed run can read too."""
    from tunefork._data.in_memory import source_names

    return settings | {name: source_names(settings[name]) for name in SOURCE_SETTINGS if name in settings}


def preview(*, config: ConfigFile = None, **settings: Any) -> list[dict[str, Any]]:
    """Show what would be trained.

    Takes the data options as keywords, and returns `{"row", "ids", "trained"}` for each sequence,
    with `"label"` where the data has pairs or labels.
    """
    from tunefork._jobs.preview import preview_sequences

    return preview_sequences(read_settings(DataSettings, _with_records_on_disk(settings), config))


def devices() -> dict[str, Any]:
    """Each device with its capabilities, and any accelerator that torch cannot use: what `--json` prints."""
    from tunefork._jobs.devices import describe_devices

    return describe_devices()


def doctor(*, config: ConfigFile = None, **settings: Any) -> dict[str, Any]:
    """Test a device against the CPU. Returns what `--json` prints; `["ok"]` is the verdict."""
    parsed = read_settings(DoctorSettings, settings, config)

    from tunefork._doctor.command import run_doctor

    collectives = None
    if parsed.nproc or parsed.devices or parsed.nodes > 1:
        request = {"device": parsed.device, "time_limit": parsed.time_limit}
        entry = "tunefork._doctor.collectives:check_collectives"
        collectives = partial(launch, entry, request, parsed, parsed.device, _SECONDS_FOR_COLLECTIVES)
    return run_doctor(parsed.device, parsed.model, parsed.trust_remote_code, parsed.time_limit, collectives)


def compare(a: FilePath, b: FilePath, *, report: FilePath | None = None) -> dict[str, Any]:
    """Judge whether two runs agree. Returns what `--json` prints; `["agree"]` is the verdict.

    With `report`, also draw both runs and the verdict on that HTML page.
    """
    from tunefork._compare import compare_runs

    result = compare_runs(Path(a), Path(b))
    if report is not None:
        from tunefork._report import write_report

        write_report([Path(a), Path(b)], Path(report), comparison=result)
    return result


def report(*runs: FilePath, out: FilePath | None = None) -> Path:
    """Draw one run, or several over each other, on an HTML page that works offline. Returns the page's path."""
    from tunefork._report import write_report

    return write_report([Path(run) for run in runs], None if out is None else Path(out))


def audit(*paths: FilePath) -> dict[str, Any]:
    """Find vendor-bound code in Python files and notebooks. Returns what `--json` prints."""
    from tunefork._audit import audit_paths

    return audit_paths([Path(path) for path in paths])
