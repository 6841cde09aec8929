"""The commands as Python functions. Each imports its job late, so that `--help` needs no torch."""

import os
from pathlib import Path
from typing import Any

from tunefork._config import DataSettings, DoctorSettings, LaunchSettings, TrainSettings, read_settings
from tunefork._run_folder import Run, choose_folder

FilePath = str | os.PathLike[str]
ConfigFile = FilePath | None


def sft(*, config: ConfigFile = None, **settings: Any) -> Run:
    """Fine-tune a model on example replies.

    Takes the options of `tunefork sft` as keywords, such as `model`, `data`, `out` and `batch_size`.
    Raises `RefusedError` for a request that cannot be served, and `RunFailedError` for a run that fails.
    """
    from tunefork._jobs.inputs import read_inputs

    parsed = read_settings(TrainSettings, settings, config)
    choose_folder(parsed)  # Refuses a taken folder before anything slow.
    inputs = read_inputs(parsed, parsed.eval_data)

    from tunefork._jobs.train import train
    from tunefork._objectives.sft import Sft

    return train("sft", Sft(), parsed, inputs)


def preview(*, config: ConfigFile = None, **settings: Any) -> list[dict[str, Any]]:
    """Show what would be trained.

    Takes the data options as keywords, and returns `{"row", "ids", "trained"}` for each sequence.
    """
    from tunefork._jobs.preview import preview_sequences

    return preview_sequences(read_settings(DataSettings, settings, config))


def devices() -> dict[str, Any]:
    """Each device with its capabilities, and any accelerator that torch cannot use: what `--json` prints."""
    from tunefork._jobs.devices import describe_devices

    return describe_devices()


def doctor(*, config: ConfigFile = None, **settings: Any) -> dict[str, Any]:
    """Test a device against the CPU. Returns what `--json` prints; `["ok"]` is the verdict."""
    parsed = read_settings(DoctorSettings, settings, config)

    from tunefork._doctor.command import run_doctor

    return run_doctor(**parsed.model_dump(exclude_none=True, exclude=set(LaunchSettings.model_fields)))


def compare(a: FilePath, b: FilePath) -> dict[str, Any]:
    """Judge whether two runs agree. Returns what `--json` prints; `["agree"]` is the verdict."""
    from tunefork._compare import compare_runs

    return compare_runs(Path(a), Path(b))


def audit(*paths: FilePath) -> dict[str, Any]:
    """Find vendor-bound code in Python files and notebooks. Returns what `--json` prints."""
    from tunefork._audit import audit_paths

    return audit_paths([Path(path) for path in paths])
