"""The run folder: what it holds, how it is read, and who may write to it."""

import glob
import json
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError

FORMAT = 1
MODEL_FOLDER = "model"
CHECKPOINTS, TRACE = "checkpoints", "trace.json"
# The state after the last step, from which a finished run can train on. It is laid out as `checkpoints/` is.
FINAL_CHECKPOINT = "final_checkpoint"
SWEEP = "sweep.json"
CONFIG, RECORD, METRICS = "config.yaml", "run.json", "metrics.jsonl"
REPORT, SAMPLES, TRACKERS = "report.html", "samples.jsonl", "trackers"
_LOCK = ".lock"
# There from when a new run starts to clear its folder until it has a run.json. What a kill leaves beside it is ours.
BEGINNING = ".beginning"
ENTRIES = (MODEL_FOLDER, CHECKPOINTS, FINAL_CHECKPOINT, TRACE, REPORT, SAMPLES, TRACKERS, CONFIG, METRICS, RECORD)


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
        return yaml.safe_load((self.path / CONFIG).read_bytes())

    @property
    def info(self) -> dict[str, Any]:
        """The status, device, versions, data counts and automatic choices."""
        return json.loads((self.path / RECORD).read_bytes())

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
    """What an evaluation is judged by, its first task metric or else its loss, and a value that is better if lower."""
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
    if not (path / SWEEP).is_file():
        return path, None
    if not (best := json.loads((path / SWEEP).read_bytes())["best"]):
        raise RefusedError(f"No run of the sweep in {path} has finished well. Give its command again.")
    return path / best, None


def resume_command(run: Run) -> str:
    return f"tunefork resume {shlex.quote(str(run.path))}"


def run_of_model(path: Path) -> Run | None:
    """The run whose folder this is, or whose `model/`."""
    folder = path.parent if path.name == MODEL_FOLDER and not holds_run(path) else path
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
    """What run.json holds, if this tunefork knows its format. Damage raises `OSError` or `ValueError`."""
    if not holds_run(folder):
        cause = f"it holds no {RECORD}" if folder.exists() else "it does not exist"
        raise RefusedError(f"{folder} is not a run: {cause}. Name the folder that --out made.")
    info = Run(folder).info
    if not isinstance(info, dict) or "format" not in info:
        raise ValueError("it names no format")
    if info["format"] != FORMAT:
        raise RefusedError(f"{folder} has format {info['format']!r}, from a later tunefork. Upgrade to read it.")
    return info


def holds_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def choose_folder(settings: TrainSettings) -> Path:
    """Where the run will go. Nothing is written or removed yet."""
    if settings.out is None:
        stem = re.sub(r"[^\w.]+", "-", f"{Path(settings.model).name}-{Path(settings.data[0]).stem}")
        return next(path for number in count(1) if not (path := Path("runs", f"{stem}-{number}").absolute()).exists())
    out = settings.out
    if blocker := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise RefusedError(f"--out needs a folder, and {blocker} is a file.")
    if holds_run(out):
        if not settings.overwrite:
            raise RefusedError(f"{out} already holds a run. Choose another --out, or pass --overwrite to replace it.")
        refuse_if_live(out)
        needed = [Path(name).resolve() for name in (settings.model, *settings.data, *(settings.eval_data or ()))]
        doomed = [(out / entry).resolve() for entry in ENTRIES]
        if needed[0] == out.resolve() or any(path.is_relative_to(entry) for path in needed for entry in doomed):
            raise RefusedError(f"{out} holds the model or the data that this run starts from. Choose another --out.")
    elif not (out / BEGINNING).exists() and (taken := [entry for entry in ENTRIES if (out / entry).exists()]):
        raise RefusedError(f"{out} is not a run, and a run would replace its {taken[0]}. Choose another --out.")
    return out


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The system lets go of the lock when the process ends, however it ends."""
    lock = FileLock(folder / _LOCK)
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
