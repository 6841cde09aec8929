"""The file of predictions, which grows by whole lines and knows the job that it belongs to."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunefork._config import LaunchSettings, flag
from tunefork._config.inference import InferenceSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._evaluation.settings import PredictSettings
from tunefork._job.inputs import Inputs
from tunefork._job.job import Job
from tunefork._runs import migration
from tunefork._runs.outputs import OutputFile, refuse_unfit_file

_OWN_KEYS = ("prediction", "cut_off", "tool_calls", "episode", "scores", "earlier_turns", "error")
# These may differ between two starts of one job. What they name is compared by its content.
_MAY_CHANGE = {*LaunchSettings.model_fields, *InferenceSettings.model_fields}
_MAY_CHANGE |= {"model", "base", "checkpoint", "data", "out", "overwrite", "chat_template"}


def line_of(columns: Mapping[str, Any], **own: Any) -> dict[str, Any]:
    """A column that has one of our names stays, as `data_NAME`."""
    kept = {}
    for name, value in columns.items():
        stored = name
        while stored in _OWN_KEYS or (stored != name and stored in columns):
            stored = f"data_{stored}"
        kept[stored] = value
    return kept | {name: value for name, value in own.items() if value or name == "prediction"}


def _encoded(line: Mapping[str, Any]) -> bytes:
    # Arrow has dates, decimals and bytes.
    return json.dumps(line, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


class Predictions:
    """The lines of one job. Nothing on disk changes until the first lines are ready."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = self.cut_off = 0
        self._out = self._written = OutputFile(path)
        # The description of the job, if that is still to be written before the first line.
        self._new_record: str | None = None
        self._sums: Counter[str] = Counter()
        self._scored: Counter[str] = Counter()

    @property
    def metrics(self) -> dict[str, float]:
        return {name: self._sums[name] / count for name, count in self._scored.items()}

    def open(self, job: Job[PredictSettings], inputs: Inputs, columns: Iterator[Mapping[str, Any]]) -> None:
        """Keeps the whole lines that the same job has written. `columns` are those of each record."""
        refuse_unfit_file(self.path, inputs.paths(), self._holds_predictions, "a file of tunefork's predictions")
        settings = job.settings.model_dump(mode="json", exclude=_MAY_CHANGE, exclude_defaults=True)
        record = {"format": migration.FORMAT, "settings": settings, "inputs": inputs.to_json()}
        record["precision"] = job.settings.precision
        with self._explaining():
            if job.settings.overwrite and not self._out.is_empty:
                self._written = self._out.replacement
            difference = None if self._written.is_empty else self._difference(job, record)
            if difference and not job.settings.overwrite:
                raise self._refusal(f"was not written with this model, data and settings. {difference}")
            if difference or self._written.is_empty:
                self._new_record = json.dumps(record)
            else:
                os.truncate(self._written.path, self._take_whole_lines(columns))

    def finish(self) -> None:
        """With --overwrite, the new lines now take the place of the old ones."""
        if self._written is not self._out:
            with self._explaining():
                self._out.take_replacement()

    def _holds_predictions(self, path: Path) -> bool:
        """The record beside the file may have outlived it, so its first line must be one of ours too."""
        with path.open("rb") as file:
            first = file.readline()
        return self._out.record is not None and (
            b'"prediction": ' in first or (first[:1] == b"{" and b"\n" not in first)
        )

    def _difference(self, job: Job[PredictSettings], record: Mapping[str, Any]) -> str | None:
        earlier = migration.upgrade_predictions(self._written.record or "", self.path, job, dict(record))
        if earlier is None:
            return "One of them has changed"
        before, now = (Inputs.from_json(each["inputs"]) for each in (earlier, record))
        if changes := now.changed_since(before):
            return f"{changes[0]} has changed"
        unlike = [
            name
            for name in {*earlier["settings"], *record["settings"]}
            if earlier["settings"].get(name) != record["settings"].get(name)
        ]
        unlike += {each.setting for each in before.items} ^ {each.setting for each in now.items}
        # Another device may choose another precision, but one that is asked for must hold for every line.
        if record["precision"] not in ("auto", earlier.get("precision", record["precision"])):
            unlike.append("precision")
        return f"{flag(min(unlike))} differs" if unlike else None

    def append(self, lines: Iterable[Mapping[str, Any]]) -> None:
        with self._explaining():
            if self._new_record:
                self._written.begin(self._new_record)
                self._new_record = None
            with self._written.path.open("ab") as file:
                for line in lines:
                    file.write(_encoded(line))
                    self._count(line)

    def _take_whole_lines(self, columns: Iterator[Mapping[str, Any]]) -> int:
        size = 0
        with self._written.path.open("rb") as file:
            for text in file:
                own = next(columns, None)
                # A kill can tear the last line, anywhere.
                start = b"" if own is None else _encoded(line_of(own, prediction=None)).removesuffix(b"null}\n")
                if own is None or not (text.startswith(start) or start.startswith(text)):
                    raise self._refusal(f"has been changed at line {self.count + 1}")
                if text.endswith(b"\n"):
                    try:
                        self._count(json.loads(text))
                    except ValueError:
                        raise self._refusal(f"has been changed at line {self.count + 1}") from None
                    size += len(text)
        return size

    def _count(self, line: Mapping[str, Any]) -> None:
        self.count += 1
        for reply in (*line.get("earlier_turns", ()), line):
            scores = {name: value for name, value in reply.get("scores", {}).items() if value is not None}
            self._sums.update(scores)
            self._scored.update(scores.keys())
            self.cut_off += reply.get("cut_off") is True

    def _refusal(self, cause: str) -> RefusedError:
        return RefusedError(f"{self.path} {cause}. Choose another --out, or pass --overwrite to replace it.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailedError(f"Cannot write {self.path}: {error.strerror}. The same command goes on.") from None
