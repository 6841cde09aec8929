"""Reading a run for comparison, and refusing one that is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError
from safetensors import SafetensorError

from tunefork._config.settings import PrecisionName
from tunefork._core.errors import RefusedError, first_line
from tunefork._runs.folder import CONFIG, METRICS, RECORD, Run, read_info


class _Stored(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Line(_Stored):
    """A line of metrics.jsonl. A figure that was not finite is None."""

    step: int
    split: str
    loss: float | None
    grad_norm: float | None = None
    lr: float | None = None
    tokens: int | None = None
    trained_tokens: int | None = None
    skipped: bool = False
    seconds: float = 0
    peak_memory_bytes: int | None = None


class Data(_Stored):
    fingerprint: str


class Record(_Stored):
    """What a comparison needs of run.json."""

    status: str
    method: str
    precision: PrecisionName
    device: dict[str, JsonValue]
    versions: dict[str, JsonValue]
    data: Data
    eval_data: Data | None = None
    update_norm: float | None = Field(None, ge=0)


@dataclass(frozen=True)
class StoredRun:
    folder: Run
    record: Record
    settings: dict[str, Any]
    steps: list[Line]
    evaluations: dict[int, Line]

    @property
    def is_finished(self) -> bool:
        return self.record.status == "finished"


def read_run(path: Path) -> StoredRun:
    folder = Run(path)
    with refusing_damage(folder.path, RECORD):
        record = Record.model_validate(read_info(folder.path))
    with refusing_damage(folder.path, CONFIG):
        settings = TypeAdapter(dict[str, JsonValue]).validate_python(folder.config)
    with refusing_damage(folder.path, METRICS):
        lines = [Line.model_validate(line) for line in folder.metrics]
        steps = [line for line in lines if line.split == "train"]
        _check_numbering(steps, record)
    return StoredRun(folder, record, settings, steps, {line.step: line for line in lines if line.split == "eval"})


def _check_numbering(steps: list[Line], record: Record) -> None:
    if record.status == "finished" and not steps:
        raise ValueError("the run finished, and no step is logged")
    for expected, line in enumerate(steps, 1):
        if line.step != expected:
            raise ValueError(f"step {line.step} stands where step {expected} should")


@contextmanager
def refusing_damage(run: Path, entry: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, yaml.YAMLError, SafetensorError) as error:
        raise RefusedError(f"Cannot read {entry} of the run in {run}: {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return ": ".join([*map(str, problem["loc"]), problem["msg"]])
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return first_line(error)
