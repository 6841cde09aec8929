"""Reading a run that may still be training, as series of metrics that can be thinned and smoothed for drawing."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
from pydantic import BaseModel
from pydantic_core import from_json

from tunefork._runs.folder import CONFIG, METRICS, RECORD, SAMPLES, Run, read_info
from tunefork._runs.reading import refusing_damage

_BUCKETS = 400
_SMOOTHING_REACH = 1 / 25
# Past any real figure, and small enough that sums and ranges cannot overflow.
_LARGEST = 1e100


def is_number(value: Any) -> bool:
    return type(value) in (float, int) and -_LARGEST < value < _LARGEST


@dataclass(frozen=True)
class Series:
    """A value is NaN where the step has none."""

    steps: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, which: np.ndarray) -> "Series":
        return Series(self.steps[which], self.values[which])

    def known(self) -> "Series":
        return self[np.isfinite(self.values)]

    def thinned(self) -> "Series":
        """Both ends, and the lowest and highest of each stretch of steps, so that no spike is lost."""
        if len(self) <= 2 * _BUCKETS:
            return self
        width = -(-len(self) // _BUCKETS)
        buckets = np.pad(self.values, (0, -len(self) % width), constant_values=np.nan).reshape(-1, width)
        starts, missing = np.arange(0, len(self), width), np.isnan(buckets)
        lowest = starts + np.where(missing, np.inf, buckets).argmin(axis=1)
        highest = starts + np.where(missing, -np.inf, buckets).argmax(axis=1)
        return self[np.array(sorted({0, len(self) - 1, *lowest.tolist(), *highest.tolist()}))]

    def smoothed(self) -> "Series":
        """A centred, weighted mean of at least one known value. Unlike a running mean it does not lag."""
        known = self.known()
        starts = np.arange(0, len(known), -(-len(known) // _BUCKETS))
        counts = np.diff(starts, append=len(known))
        reach = max(2, round(len(starts) * _SMOOTHING_REACH))
        weights = np.hanning(2 * reach + 3)[1:-1]
        sums, shares = (np.convolve(each, weights) for each in (np.add.reduceat(known.values, starts), counts))
        return Series(np.add.reduceat(known.steps, starts) / counts, (sums / shares)[reach:-reach])


class Log:
    """The lines of one split of metrics.jsonl, by column."""

    def __init__(self, lines: list[dict[str, Any]]) -> None:
        self._lines = lines
        self._columns: dict[str, Series] = {}
        self.steps = np.array([line["step"] for line in lines], dtype=float)
        self.names = dict.fromkeys(chain.from_iterable(lines))

    def __getitem__(self, name: str) -> Series:
        """The steps that log `name`. One that logs null is kept, as a gap."""
        if name not in self._columns:
            self._columns[name] = self._column(name)
        return self._columns[name]

    def _column(self, name: str) -> Series:
        values = [line[name] for line in self._lines if name in line]
        if len(values) == len(self._lines):
            return Series(self.steps, _numbers(values))
        return Series(self.steps[[name in line for line in self._lines]], _numbers(values))

    def rate(self, name: str) -> Series:
        """`name` a second, at each step that has both."""
        amount, seconds = self[name], self["seconds"]
        steps, ours, theirs = np.intersect1d(amount.steps, seconds.steps, return_indices=True)
        return Series(steps, amount.values[ours] / np.where(seconds.values > 0, seconds.values, np.nan)[theirs])

    @cached_property
    def skipped_steps(self) -> list[int]:
        return [line["step"] for line in self._lines if line.get("skipped")]

    def phase_seconds(self) -> dict[str, float]:
        timed = [phases for line in self._lines if isinstance(phases := line.get("phases"), dict)]
        return {
            name: float(np.nansum(_numbers([phases.get(name, 0) for phases in timed])))
            for name in dict.fromkeys(chain.from_iterable(timed))
        }


def _numbers(values: list[Any]) -> np.ndarray:
    # The usual column needs no look at each value. Only an integer past any float's range overflows.
    if set(map(type, values)) <= {float, int, NoneType}:
        with suppress(OverflowError):
            numbers = np.array(values, dtype=float)
            return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)
    return np.array([value if is_number(value) else np.nan for value in values], dtype=float)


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
