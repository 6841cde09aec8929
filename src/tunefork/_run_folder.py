"""The run folder: what it holds, how it is written, and how it is read."""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from tunefork._config import TrainSettings
from tunefork._errors import RefusedError

FORMAT = 1
MODEL_FOLDER = "model"
_CONFIG, _RECORD, _METRICS = "config.yaml", "run.json", "metrics.jsonl"
TRACE = "trace.json"
_ENTRIES = (MODEL_FOLDER, TRACE, _CONFIG, _METRICS, _RECORD)


@dataclass(frozen=True)
class Run:
    """A run's folder. Every property reads the files as they are now."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model_path(self) -> Path:
        """A peft adapter or a transformers model, with its tokenizer."""
        return self.path / MODEL_FOLDER

    @property
    def config(self) -> dict[str, Any]:
        """Every setting."""
        return yaml.safe_load((self.path / _CONFIG).read_bytes())

    @property
    def info(self) -> dict[str, Any]:
        """The status, device, versions, data counts and automatic choices."""
        return json.loads((self.path / _RECORD).read_bytes())

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry for each step and for each evaluation."""
        # What follows the last newline is a line still being written.
        return [json.loads(line) for line in (self.path / _METRICS).read_bytes().split(b"\n")[:-1]]


def holds_run(folder: Path) -> bool:
    return (folder / _RECORD).is_file()


def choose_folder(settings: TrainSettings) -> Path:
    """Where the run will go. Nothing is written or removed yet."""
    if settings.out is None:
        stem = re.sub(r"[^\w.]+", "-", f"{Path(settings.model).name}-{settings.data.stem}")
        return next(path for number in count(1) if not (path := Path("runs", f"{stem}-{number}").absolute()).exists())
    out = settings.out
    if blocker := next((path for path in (out, *out.parents) if path.exists() and not path.is_dir()), None):
        raise RefusedError(f"--out needs a folder, and {blocker} is a file.")
    if holds_run(out):
        if not settings.overwrite:
            raise RefusedError(f"{out} already holds a run. Choose another --out, or pass --overwrite to replace it.")
        model = Path(settings.model).resolve()
        if model == out.resolve() or model.is_relative_to((out / MODEL_FOLDER).resolve()):
            raise RefusedError(f"{out} holds the model that this run starts from. Choose another --out.")
    elif taken := [entry for entry in _ENTRIES if (out / entry).exists()]:
        raise RefusedError(f"{out} is not a run, and a run would replace its {taken[0]}. Choose another --out.")
    return out


class RunWriter:
    """Begins a run in its folder, in place of any that is there."""

    def __init__(self, folder: Path, settings: TrainSettings, info: Mapping[str, Any]) -> None:
        self.run = Run(folder)
        self._info = {"format": FORMAT, "status": "running", **info}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.update()
            if self.run.model_path.exists():
                shutil.rmtree(self.run.model_path)
            (folder / TRACE).unlink(missing_ok=True)
            self._write(_CONFIG, yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True))
            self._write(_METRICS, "")
        except OSError as error:
            raise RefusedError(f"Cannot write the run to {folder}: {error.strerror}. Choose another --out.") from None

    def update(self, **info: Any) -> None:
        self._info.update(info)
        self._write(_RECORD, json.dumps(self._info, indent=2) + "\n")

    def log(self, metrics: Mapping[str, Any]) -> None:
        # JSON has no NaN, and a zero would pass for a real value.
        line = {key: None if _is_not_finite(value) else value for key, value in metrics.items()}
        with (self.run.path / _METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def save_model(self, write: Callable[[Path], None]) -> None:
        """`model/` appears whole or not at all."""
        aside = self.run.path / f".{MODEL_FOLDER}.partial"
        shutil.rmtree(aside, ignore_errors=True)
        write(aside)
        aside.rename(self.run.model_path)

    def _write(self, name: str, text: str) -> None:
        aside = self.run.path / f".{name}.partial"
        aside.write_text(text, encoding="utf-8")
        aside.replace(self.run.path / name)


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
