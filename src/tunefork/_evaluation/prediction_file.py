"""The file of predictions, which grows by whole lines and knows the job that it belongs to."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunefork._config import LaunchSettings, flag
from tunefork._config.inference import InferenceSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import warn
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.prompt_rows import Answer
from tunefork._job.inputs import Inputs
from tunefork._job.job import Job
from tunefork._runs import migration
from tunefork._runs.outputs import OutputFile, refuse_unfit_file

_OWN_KEYS = ("prediction", "cut_off", "tool_calls", "episode", "scores", "earlier_turns", "error")
# These may differ between two starts of one job. What they name is compared by its content.
_MAY_CHANGE = {*LaunchSettings.model_fields, *InferenceSettings.model_fields}
_MAY_CHANGE |= {"model", "base", "checkpoint", "data", "out", "overwrite", "chat_template"}
_MAY_CHANGE |= {"concurrency", "request_timeout", "judge", "judge_endpoint", "workers"}


def line_of(columns: Mapping[str, Any], own: Mapping[str, Any], more_keys: Collection[str] = ()) -> dict[str, Any]:
    """A column that has one of our names stays, as `data_NAME`."""
    kept = {}
    for name, value in columns.items():
        stored = name
        while stored in _OWN_KEYS or stored in more_keys or (stored != name and stored in columns):
            stored = f"data_{stored}"
        kept[stored] = value
    return kept | {name: value for name, value in own.items() if value or name == "prediction"}


def encoded(line: Mapping[str, Any]) -> bytes:
    # Arrow has dates, decimals and bytes.
    return json.dumps(line, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def digest_of(line: bytes) -> str:
    return hashlib.blake2b(line, digest_size=8).hexdigest()


class _LoggedFile(OutputFile):
    """The first line of its record describes the job. With --keep, a log follows."""

    @property
    def record_path(self) -> Path:
        return self._record


class Predictions:
    """The lines of one job. Nothing on disk changes until the first lines are ready."""

    def __init__(self, path: Path, more_keys: Collection[str] = ()) -> None:
        """`more_keys` are ours in this job alone, such as `samples`. In any other, a column keeps such a name."""
        self.path, self._more_keys = path, more_keys
        self.count = self._cut_off = self._unanswered = 0
        self._out = self._written = _LoggedFile(path)
        # The description of the job, if that is still to be written before the first line.
        self._new_record: str | None = None
        self._sums: Counter[str] = Counter()
        self._scored: Counter[str] = Counter()

    def summary(self) -> dict[str, Any]:
        counts = {"records": self.count, "unanswered": self._unanswered, "cut_off": self._cut_off}
        metrics = {name: self._sums[name] / count for name, count in self._scored.items()}
        return {"out": str(self.path), **counts, "metrics": metrics}

    def report(self) -> None:
        if self._cut_off:
            cause = "were cut off by --max-new-tokens or the context"
            warn(f"{self._cut_off:,} of the replies {cause}. They say `cut_off`.")

    def open(self, job: Job[PredictSettings], inputs: Inputs, columns: Iterator[Mapping[str, Any]]) -> None:
        """Keeps the whole lines that the same job has written. `columns` are those of each record."""
        settings = job.settings
        refuse_unfit_file(self.path, inputs.paths(), self._holds_predictions, "a file of tunefork's predictions")
        # A server's model is known only by its name. --skip-bad-rows is how to get past records that it refuses.
        may_change = _MAY_CHANGE - {"model"} | {"skip_bad_rows"} if settings.endpoint else _MAY_CHANGE
        described = settings.model_dump(mode="json", exclude=may_change, exclude_defaults=True)
        record = {"format": migration.FORMAT, "settings": described, "inputs": inputs.to_json()}
        record["precision"] = settings.precision
        with self._explaining():
            if settings.overwrite and not self._out.is_empty:
                self._written = _LoggedFile(self._out.replacement.path)
            is_afresh = self._written.is_empty and (
                not self._has_begun() or (settings.overwrite and self._written is self._out)
            )
            difference = None if is_afresh else self._difference(job, record)
            if difference and not (settings.overwrite or self._written.is_empty):
                raise self._refusal(f"was not written with this model, data and settings. {difference}")
            if difference or is_afresh:
                self._new_record = json.dumps(record) + "\n"
            else:
                self._take_whole_lines(columns)

    def _has_begun(self) -> bool:
        return not self._written.is_empty

    def finish(self) -> None:
        """With --overwrite, the new lines now take the place of the old ones."""
        if self._written is not self._out:
            with self._explaining():
                self._out.take_replacement()

    def _holds_predictions(self, path: Path) -> bool:
        """The record beside the file may have outlived it, so its first line must be one of ours too."""
        with path.open("rb") as file:
            first = file.readline()
        if (record := self._out.record) is None:
            return False
        # A kill may have torn the line, or have come while --overwrite had emptied the record.
        is_killed = first[:1] == b"{" and (b"\n" not in first or not record)
        return b'"prediction": ' in first or digest_of(first) in record or is_killed

    def _difference(self, job: Job[PredictSettings], record: Mapping[str, Any]) -> str | None:
        stored = (self._written.record or "").partition("\n")[0]
        # An earlier release's record is checked against a local model.
        is_readable = stored.startswith("{") or not job.settings.endpoint
        earlier = migration.upgrade_predictions(stored, self.path, job, dict(record)) if is_readable else None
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

    def append(self, answers: Iterable[Answer]) -> None:
        with self._explaining():
            if self._new_record:
                self._written.begin(self._new_record)
                self._new_record = None
            self._write(answers)

    def _write(self, answers: Iterable[Answer]) -> None:
        with self._written.path.open("ab") as file:
            for answer in answers:
                line = line_of(answer.row.columns, answer.keys, self._more_keys)
                file.write(encoded(line))
                self._count_line(line)

    def _take_whole_lines(self, columns: Iterator[Mapping[str, Any]]) -> None:
        size = 0
        with self._written.path.open("rb") as file:
            for text in file:
                own = next(columns, None)
                # A kill can tear the last line, anywhere.
                start = encoded(line_of(own or {}, {"prediction": None}, self._more_keys)).removesuffix(b"null}\n")
                if own is None or not (text.startswith(start) or start.startswith(text)):
                    raise self._refusal(f"has been changed at line {self.count + 1}")
                if text.endswith(b"\n"):
                    try:
                        self._count_line(json.loads(text))
                    except ValueError:
                        raise self._refusal(f"has been changed at line {self.count + 1}") from None
                    size += len(text)
        os.truncate(self._written.path, size)

    def _count_line(self, line: Mapping[str, Any]) -> None:
        turns = *line.get("earlier_turns", ()), line
        groups = [turn.get("samples", [turn]) if "samples" in self._more_keys else [turn] for turn in turns]
        is_answered = any(reply["prediction"] is not None for reply in groups[-1])
        self._count([reply for group in groups for reply in group], is_answered)

    def _count(self, replies: Iterable[Mapping[str, Any]], is_answered: bool) -> None:
        self.count += 1
        self._unanswered += not is_answered
        for reply in replies:
            scores = {name: value for name, value in reply.get("scores", {}).items() if value is not None}
            self._sums.update(scores)
            self._scored.update(scores.keys())
            self._cut_off += reply.get("cut_off") is True

    def _refusal(self, cause: str) -> RefusedError:
        return RefusedError(f"{self.path} {cause}. Choose another --out, or pass --overwrite to replace it.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailedError(f"Cannot write {self.path}: {error.strerror}. The same command goes on.") from None
