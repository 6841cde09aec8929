"""The file of predictions, which grows by whole lines and knows the command that it belongs to."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.files import atomic_write

_OWN_KEYS = ("prediction", "tool_calls", "episode", "scores", "error")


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
    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._identity_file = path.with_name(f".{path.name}.tunefork")
        self._sums: Counter[str] = Counter()
        self._scored: Counter[str] = Counter()

    @property
    def metrics(self) -> dict[str, float]:
        return {name: self._sums[name] / count for name, count in self._scored.items()}

    def open(self, identity: str, columns: Iterator[Mapping[str, Any]], overwrite: bool) -> None:
        """Keeps the whole lines that the same command has written. `columns` are those of each record."""
        if self.path.exists() and not self.path.is_file():
            raise RefusedError(f"--out needs an ordinary file, and {self.path} is none.")
        with self._explaining():
            if overwrite or not self.path.exists() or not self.path.stat().st_size:
                self.path.write_bytes(b"")
                with atomic_write(self._identity_file) as partial:
                    partial.write_text(identity)
            elif self._identity_file.is_file() and self._identity_file.read_text() == identity:
                os.truncate(self.path, self._take_whole_lines(columns))
            else:
                raise self._refusal("was not written with this model, data and settings")

    def append(self, lines: Iterable[Mapping[str, Any]]) -> None:
        with self._explaining(), self.path.open("ab") as file:
            for line in lines:
                file.write(_encoded(line))
                self._count(line)

    def _take_whole_lines(self, columns: Iterator[Mapping[str, Any]]) -> int:
        size = 0
        with self.path.open("rb") as file:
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
        scores = {name: value for name, value in line.get("scores", {}).items() if value is not None}
        self._sums.update(scores)
        self._scored.update(scores.keys())

    def _refusal(self, cause: str) -> RefusedError:
        return RefusedError(f"{self.path} {cause}. Choose another --out, or pass --overwrite to replace it.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFailedError(f"Cannot write {self.path}: {error.strerror}. The same command goes on.") from None
