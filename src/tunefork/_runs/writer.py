"""Writing a run's folder, so that a kill at any moment leaves one that can be resumed."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tunefork._config import TrainSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RunFailedError, RunStoppedError, first_line
from tunefork._core.files import atomic_write, remove_partials
from tunefork._runs.folder import (
    CONFIG,
    EARLIER_MODELS,
    ENTRIES,
    HELD_OUT_SCORES,
    METRICS,
    MODEL_FOLDER,
    RECORD,
    REPORT,
    SAMPLES,
    TRACE,
    TRACKERS,
    TRAINED_RECORDS,
    Run,
)
from tunefork._runs.held_out import scores_line
from tunefork._runs.intervals import Mean
from tunefork._runs.migration import FORMAT
from tunefork._runs.outputs import OutputFolder


class RunWriter:
    """Every rank has a writer, but only that of rank 0 `writes`. On the others, updating and saving do nothing."""

    def __init__(self, run: Run, writes: bool, replaces: bool) -> None:
        self.run = run
        self.folder = OutputFolder(run.path, "run")
        self.writes = writes
        self._replaces = replaces
        self._info: dict[str, Any] = {}

    @contextmanager
    def running(self, settings: TrainSettings, info: Mapping[str, Any], steps_done: int) -> Iterator[None]:
        """Begin, or go on after `steps_done`, and record how the run ends."""
        self._info = {"format": FORMAT, "status": "running", **info}
        with self._explaining():
            self._begin(settings.model_copy(update={"out": self.run.path}), steps_done)
        try:
            yield
        except BaseException as error:
            was_asked = isinstance(error, KeyboardInterrupt | RunStoppedError)
            # On a full disk this fails too, and must not hide the first error.
            with suppress(RunFailedError):
                self.update(status="stopped" if was_asked else "failed", error=first_line(error))
            raise
        self.update(status="finished")

    def complete(self) -> None:
        """For a run that was killed after it had written its model."""
        self._info = {name: value for name, value in self.run.info.items() if name != "error"}
        with self._explaining():
            self.folder.claim()
            remove_partials(self.run.path)
            self.folder.drop_replaced()
        self.update(status="finished")

    def update(self, **info: Any) -> None:
        self._info.update(info)
        if self.writes:
            with self._explaining():
                self._write(RECORD, json.dumps(self._info, indent=2) + "\n")

    def update_choice(self, name: str, choice: Choice[Any]) -> None:
        self.update(choices={**self._info.get("choices", {}), name: vars(choice)})

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._append(METRICS, [metrics])

    def log_samples(self, samples: Iterable[Mapping[str, Any]]) -> None:
        self._append(SAMPLES, samples)

    def log_held_out(self, step: int, means: Mapping[str, Mean]) -> None:
        self._append(HELD_OUT_SCORES, [scores_line(step, means)])

    def save_trained_records(self, keys: np.ndarray) -> None:
        if self.writes:
            with self._explaining(), self.folder.writing(TRAINED_RECORDS) as partial, partial.open("wb") as file:
                np.save(file, keys)

    def save_model(self, write: Callable[[Path], None]) -> None:
        """An extended run keeps its old model too, since other runs may have been trained on that."""
        if self.writes:
            earlier = f"{EARLIER_MODELS}/step-{self._info.get('model_step')}"
            with self._explaining():
                with self.folder.writing(MODEL_FOLDER, keep_old_as=earlier) as partial:
                    write(partial)
                self.folder.drop_replaced()

    def _begin(self, settings: TrainSettings, steps_done: int) -> None:
        logs = METRICS, SAMPLES, *[HELD_OUT_SCORES] * bool(settings.eval_data or settings.eval_share)
        kept = {name: self._lines_through(name, steps_done) for name in logs}
        if self._replaces:
            self.folder.set_aside()
        trackers = (f"{TRACKERS}/{name}/" for name in settings.track)
        self.folder.claim(RECORD, CONFIG, *logs, REPORT, *[TRACE] * settings.profile, *trackers)
        for entry in set(ENTRIES) - {REPORT}:  # `tunefork report` takes no lock.
            remove_partials(self.run.path, entry)
        for name, lines in kept.items():
            self._write(name, lines)
        self._write(CONFIG, yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True))
        self.update()  # Last, since a folder without run.json holds no run.

    def _lines_through(self, name: str, step: int) -> str:
        """The file's lines up to `step`. Later steps will be done again, and the last line may be incomplete."""
        kept = ""
        if step and (path := self.run.path / name).exists():
            for line in path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True):
                with suppress(ValueError):
                    kept += line if json.loads(line)["step"] <= step else ""
        return kept

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        with self._explaining(), (self.run.path / name).open("a", encoding="utf-8") as file:
            for line in lines:
                print(as_json_line(line), file=file)

    def _write(self, name: str, text: str) -> None:
        with atomic_write(self.run.path / name) as partial:
            partial.write_text(text, encoding="utf-8")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailedError(f"Cannot write to {self.run.path}: {error.strerror or error}.") from None


def as_json_line(line: Mapping[str, Any]) -> str:
    """JSON has no NaN, and a zero would pass for a real value."""
    return json.dumps({key: None if _is_not_finite(value) else value for key, value in line.items()})


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
