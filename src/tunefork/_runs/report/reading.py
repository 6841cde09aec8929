"""Reading a run that may still be training, and refusing one that is damaged."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from tunefork._runs.compare.reading import refusing_damage
from tunefork._runs.folder import CONFIG, METRICS, RECORD, SAMPLES, Run, read_info
from tunefork._runs.report.series import Log, is_number

_SAMPLES_SHOWN = 6
_SAMPLES_TAIL_BYTES = 4 * 2**20


class _Choice(BaseModel):
    value: Any
    reason: str


class Stretch(BaseModel):
    """What a run ran on, up to a resume or up to now."""

    until_step: int | None = None
    device: dict[str, Any] = {}
    layout: dict[str, Any] = {}
    precision: str | None = None
    versions: dict[str, Any] = {}
    choices: dict[str, _Choice] = {}


class Record(Stretch):
    """What the page shows of run.json."""

    status: str
    method: str | None = None
    error: str | None = None
    data: dict[str, Any] | None = None
    eval_data: dict[str, Any] | None = None
    earlier_stretches: list[Stretch] = []


@dataclass(frozen=True)
class Sample:
    step: Any
    split: Any
    prompt: Any
    completion: Any
    scores: dict[str, float]


@dataclass(frozen=True)
class ShownRun:
    name: str
    path: Path
    record: Record
    settings: dict[str, Any]
    train: Log
    held_out: Log
    samples: list[Sample]


def read_runs(paths: Sequence[Path]) -> list[ShownRun]:
    return [_read_run(path, name) for path, name in zip(paths, _distinct_names(paths), strict=True)]


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The shortest end of each path that no other has."""
    every = [path.resolve().parts for path in paths]

    def name(parts: tuple[str, ...]) -> str:
        ends = (parts[-length:] for length in range(1, len(parts) + 1))
        return str(Path(*next(end for end in ends if all(o == parts or o[-len(end) :] != end for o in every))))

    return [name(parts) for parts in every]


def _read_run(path: Path, name: str) -> ShownRun:
    with refusing_damage(path, RECORD):
        record = Record.model_validate(read_info(path))
    with refusing_damage(path, CONFIG):
        settings = {str(key): value for key, value in _mapping(Run(path).config).items()}
    with refusing_damage(path, METRICS):
        lines = _read_metrics(path / METRICS)
    with refusing_damage(path, SAMPLES):
        samples = _latest_samples(path / SAMPLES)
    train, held_out = (Log([line for line in lines if line["split"] == split]) for split in ("train", "eval"))
    return ShownRun(name, path.resolve(), record, settings, train, held_out, samples)


def _read_metrics(file: Path) -> list[dict[str, Any]]:
    if not file.exists():
        return []
    with file.open("rb") as stream:
        return [_metrics_line(text, number) for number, text in enumerate(stream, 1) if text.endswith(b"\n")]


def _metrics_line(text: bytes, number: int) -> dict[str, Any]:
    try:
        line = _parse(text)
    except ValueError:
        raise ValueError(f"line {number} is not JSON") from None
    if not (isinstance(line, dict) and is_number(line.get("step")) and "split" in line):
        raise ValueError(f"line {number} has no step or no split")
    return line


def _parse(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError:
        # The standard parser is slower, but takes lone surrogates.
        return json.loads(text)


def _latest_samples(file: Path) -> list[Sample]:
    """The newest first. Only the file's end is read, since a long run's samples can be huge."""
    if not file.exists():
        return []
    with file.open("rb") as stream:
        start = stream.seek(max(0, stream.seek(0, os.SEEK_END) - _SAMPLES_TAIL_BYTES))
        whole_lines = stream.read().split(b"\n")[1 if start else 0 : -1]
    return [_sample(_mapping(json.loads(line))) for line in reversed(whole_lines[-_SAMPLES_SHOWN:])]


def _sample(line: dict[str, Any]) -> Sample:
    scores = {name: value for name, value in line.items() if name != "step" and is_number(value)}
    return Sample(line.get("step"), line.get("split"), line.get("prompt", ""), line.get("completion", ""), scores)


def _mapping(content: Any) -> dict[Any, Any]:
    if not isinstance(content, dict):
        raise ValueError("it does not hold names with values")
    return content
