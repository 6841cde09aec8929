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
    model_step: int | None = None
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
    answer: Any = None


@dataclass(frozen=True)
class ShownRun:
    name: str
    path: Path
    record: Record
    settings: dict[str, Any]
    train: Log
    held_out: Log
    samples: list[Sample]
    # Held-out replies to the same prompts, before training and from the run's model or its latest evaluation.
    before_and_after: list[tuple[Sample, Sample]]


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
        first, last = (_samples_at_one_end(path / SAMPLES, is_tail) for is_tail in (False, True))
        pairs = _before_and_after(first, last, record.model_step if record.status == "finished" else None)
        shown = [line for line in last if not (pairs and line.get("split") == "eval")]
        samples = [_sample(line) for line in reversed(shown[-_SAMPLES_SHOWN:])]
    train, held_out = (Log([line for line in lines if line["split"] == split]) for split in ("train", "eval"))
    return ShownRun(name, path.resolve(), record, settings, train, held_out, samples, pairs)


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


def _samples_at_one_end(file: Path, is_tail: bool) -> list[dict[str, Any]]:
    """A long run's samples can be huge."""
    if not file.exists():
        return []
    with file.open("rb") as stream:
        start = stream.seek(max(0, stream.seek(0, os.SEEK_END) - _SAMPLES_TAIL_BYTES) if is_tail else 0)
        whole_lines = stream.read(_SAMPLES_TAIL_BYTES).split(b"\n")[1 if start else 0 : -1]
    return [_mapping(_parse(line)) for line in whole_lines]


def _before_and_after(
    first: list[dict[str, Any]], last: list[dict[str, Any]], step: int | None
) -> list[tuple[Sample, Sample]]:
    def by_prompt(lines: list[dict[str, Any]], step: Any) -> dict[str, Sample]:
        held_out = (line for line in reversed(lines) if (line.get("split"), line.get("step")) == ("eval", step))
        return dict(reversed({repr(line.get("prompt")): _sample(line) for line in held_out}.items()))

    steps = [line["step"] for line in last if line.get("split") == "eval" and line.get("step")]
    after = by_prompt(last, step if step in steps else steps[-1]) if steps else {}
    return [(sample, after[prompt]) for prompt, sample in by_prompt(first, 0).items() if prompt in after]


def _sample(line: dict[str, Any]) -> Sample:
    scores = {name: value for name, value in line.items() if name != "step" and is_number(value)}
    texts = line.get("prompt", ""), line.get("completion", "")
    return Sample(line.get("step"), line.get("split"), *texts, scores, line.get("answer"))


def _mapping(content: Any) -> dict[Any, Any]:
    if not isinstance(content, dict):
        raise ValueError("it does not hold names with values")
    return content
