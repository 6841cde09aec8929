"""The run folder: what it holds, how it is read, and its lock."""

import glob
import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from tunefork._config.reading import ConfigFile, read_yaml
from tunefork._core.errors import RefusedError, first_line
from tunefork._runs import migration

MODEL_FOLDER = "model"
CHECKPOINTS, TRACE = "checkpoints", "trace.json"
# The state after the last step, from which a finished run can train on. It is laid out as `checkpoints/` is.
FINAL_CHECKPOINT = "final_checkpoint"
SWEEP = "sweep.json"
CONFIG, RECORD, METRICS = "config.yaml", "run.json", "metrics.jsonl"
REPORT, SAMPLES, TRACKERS = "report.html", "samples.jsonl", "trackers"
LOCK = ".lock"
# Digests of the records that the run and its earlier stages train on, by which `eval` knows them.
TRAINED_RECORDS = "trained_records.npy"
# Each evaluation's scores record by record, from which a sweep judges noise, and `eval` knows the held-out records.
HELD_OUT_SCORES = "held_out_scores.jsonl"
# The models that an extended run had before. Other runs may have been trained on them.
EARLIER_MODELS = "earlier_models"
ENTRIES = (
    MODEL_FOLDER,
    EARLIER_MODELS,
    CHECKPOINTS,
    FINAL_CHECKPOINT,
    TRACE,
    REPORT,
    SAMPLES,
    TRAINED_RECORDS,
    HELD_OUT_SCORES,
    TRACKERS,
    CONFIG,
    METRICS,
    RECORD,
)


@dataclass(frozen=True, eq=False)
class Run:
    """A run's folder. Every property reads the files as they are now."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model_path(self) -> Path:
        """A peft adapter or a transformers model, with its tokenizer."""
        return self.path / MODEL_FOLDER

    @property
    def config(self) -> dict[str, Any]:
        """Every setting."""
        return migration.upgrade_settings(yaml.safe_load((self.path / CONFIG).read_bytes()))

    @property
    def info(self) -> dict[str, Any]:
        """The status, device, versions, inputs, prompt format, data counts and automatic choices."""
        return migration.upgrade_run_info(json.loads((self.path / RECORD).read_bytes()), self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry for each step and for each evaluation."""
        # What follows the last newline is a line still being written.
        return [json.loads(line) for line in (self.path / METRICS).read_bytes().split(b"\n")[:-1]]


def relocated(name: str, run: Run) -> str:
    """Where a file, folder or glob that the run names is now, if the two have moved together."""

    def exists(path: str) -> bool:
        return Path(path).exists() or any(glob.iglob(path, recursive=True))  # noqa: PTH207

    if not Path(name).is_absolute() or exists(name) or not (began_at := run.config.get("out")):
        return name
    moved = os.path.normpath(run.path.absolute() / os.path.relpath(name, began_at))
    return moved if exists(moved) else name


def checkpoints_of(run: Run) -> dict[int, Path]:
    paths = (path for folder in (FINAL_CHECKPOINT, CHECKPOINTS) for path in (run.path / folder).glob("step-*"))
    return dict(sorted((int(step), path) for path in paths if (step := path.name.removeprefix("step-")).isdecimal()))


def model_step(run: Run) -> int | None:
    """The step whose weights `model/` holds."""
    info = run.info
    return info.get("model_step", info["steps"]) if run.model_path.is_dir() else None


def selection_metric(line: Mapping[str, Any]) -> tuple[str, float]:
    """The name of what ranks an evaluation (its first task metric, or else its loss), and a score: lower is better."""
    name = next((name for name in line if name.startswith("metric/")), "loss")
    value = line.get(name)
    if not isinstance(value, int | float) or not math.isfinite(value):
        return name, math.inf
    return name, value if name == "loss" else -value


def run_and_step(path: Path) -> tuple[Path, int | None]:
    """A checkpoint's folder stands for its run and step, and a sweep's for its best run. All else is itself."""
    step, run = path.name.removeprefix("step-"), path.absolute().parent.parent
    if step.isdecimal() and path.absolute().parent.name in (CHECKPOINTS, FINAL_CHECKPOINT) and holds_run(run):
        return run, int(step)
    if not (path / SWEEP).is_file() or any((path / name).exists() for name in (RECORD, "config.json")):
        return path, None
    if not (best := read_sweep(path)["best"]):
        raise RefusedError(f"No run of the sweep in {path} has finished well. Go on with: {resume_command(Run(path))}")
    return path / best, None


def resume_command(run: Run) -> str:
    return f"tunefork resume {shlex.quote(str(run.path))}"


def run_of_model(path: Path) -> Run | None:
    """The run whose folder this is, or whose `model/`, or one of whose `earlier_models/`."""
    folder = path.parent if path.name == MODEL_FOLDER and not holds_run(path) else path
    folder = path.parents[1] if path.parent.name == EARLIER_MODELS else folder
    return open_run(folder) if holds_run(folder) else None


def open_run(folder: Path) -> Run:
    """The run that is to be resumed, or whose model is to be used."""
    if not holds_run(folder):
        raise RefusedError(f"{folder} holds no run. Name the folder that --out made, or start the run again.")
    try:
        read_info(folder)
    except (OSError, ValueError):
        raise RefusedError(f"{folder / RECORD} is damaged, so the run cannot be checked against its inputs.") from None
    return Run(folder)


def read_info(folder: Path) -> dict[str, Any]:
    """What run.json holds. Damage raises `OSError` or `ValueError`."""
    if not holds_run(folder):
        cause = f"it holds no {RECORD}" if folder.exists() else "it does not exist"
        raise RefusedError(f"{folder} is not a run: {cause}. Name the folder that --out made.")
    return Run(folder).info


def read_sweep(folder: Path) -> dict[str, Any]:
    """What sweep.json holds."""
    try:
        sweep = migration.upgrade_sweep(json.loads((folder / SWEEP).read_bytes()), folder)
        if absent := {"method", "settings", "request", "inputs", "points", "best"} - sweep.keys():
            raise ValueError(f"it has no {min(absent)}")
        return sweep
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RefusedError(f"{folder / SWEEP} is damaged, or is not tunefork's: {first_line(error)}.") from None


def open_config(path: str | os.PathLike[str] | None) -> ConfigFile | None:
    """The settings in a file that is given as --config."""
    return ConfigFile(Path(path), migration.upgrade_settings(read_yaml(Path(path)))) if path else None


def earlier_models(model: Path) -> list[Path]:
    """For a run's folder or its `model/`: the models that the run had before it was extended."""
    run = run_of_model(model)
    return sorted((run.path / EARLIER_MODELS).glob("step-*")) if run else []


def holds_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system lets go of the lock when the process ends, however it ends."""
    lock = FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise RefusedError(f"A live run holds {folder}. Stop it first, or wait for it to end.") from None
    except OSError as error:
        raise RefusedError(f"Cannot write the run to {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def refuse_if_live(folder: Path) -> None:
    with holding(folder):
        pass
