"""Where records come from: files, folders, globs and the hub."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRecordError, BadRow, Place, kind_of, refusing_at
from tunefork._data.readers.columnar import without_padding
from tunefork._data.readers.files import FORMATS, find_files, format_of, read_rows, suffix_of
from tunefork._data.readers.hub import is_hub_name, load_from_hub
from tunefork._data.readers.streams import Row, refusing_unreadable
from tunefork._data.schema.column_chooser import ColumnChooser
from tunefork._data.schema.columns import PROMPT, Layout, listed
from tunefork._data.schema.messages import parse_table_cell
from tunefork._data.schema.prompts import read_prompt
from tunefork._data.schema.records import Record
from tunefork._data.schema.shapes import read_record

_SPELLED_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content)"\s*:')
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])", re.IGNORECASE)


class DataSource(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.warnings: list[str] = []
        """What is there but is not read, such as a folder's other files. Complete once the records are read."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the contents."""

    @abstractmethod
    def _parts(self, asked: Collection[str]) -> Iterator[tuple[Path, Iterator[Row]]]:
        """The rows of each file. `asked` are the columns in --columns."""

    def records(self, columns: Mapping[str, str] | None = None, as_prompts: bool = False) -> Iterator[Record | BadRow]:
        """One item for each record, as it is read. `columns` maps roles to the columns that play them.

        `as_prompts` makes a prompt of every record but a document.
        """
        asked = list((columns or {}).values())
        row = 0
        first: tuple[Path, Layout] | None = None
        for path, rows in self._parts(asked):
            chooser, layout, first_row = ColumnChooser(columns, as_prompts), None, row
            is_table = format_of(path, asked) in ("CSV", "TSV")
            for line, values in rows:
                place = Place(path, line, row)
                row += 1
                if layout is None and isinstance(values, dict):
                    with refusing_at(place):
                        layout = chooser.layout(tuple(values))
                    first = first or (path, layout)
                    self._check_layout(path, layout, *first)
                yield self._record(place, values, chooser, is_table)
            if row == first_row:
                self._warn(f"{path} holds no records.")
        if not row:
            raise RefusedError(f"{self.name} holds no records.")

    def _check_layout(self, path: Path, layout: Layout, first_path: Path, first: Layout) -> None:
        if layout.contents != first.contents:
            raise RefusedError(
                f"{path} holds {layout.contents}, but {first_path} holds {first.contents}. "
                "Choose among the files with a glob, or give them as separate sources."
            )

    def _record(self, place: Place, values: object, chooser: ColumnChooser, is_table: bool) -> Record | BadRow:
        if isinstance(values, BadRecordError):
            return BadRow(place, str(values))
        if not isinstance(values, dict):
            return BadRow(place, f"the record is {kind_of(values)}, but must be an object with named columns.")
        try:
            layout = chooser.layout(tuple(values))
            if (label := layout.unread_label) and not chooser.as_prompts:
                self._warn(f"{place.path}: {label!r} is not read, so any replies that it marks as bad are used too.")
            for role in layout.columns.keys() & {"prompt", "completion", "chosen", "rejected"}:
                column = layout.columns[role]
                if is_table:
                    values[column] = parse_table_cell(values[column], column)
                elif isinstance(values[column], str) and _SPELLED_MESSAGES.match(values[column]):
                    # Unlike a table, this format could have held a list, so the text may be meant.
                    self._warn(f"{place.path}: {column!r} holds messages written as JSON text, and is read as text.")
            read = read_prompt if chooser.as_prompts or layout.shape is PROMPT else read_record
            return read(place, values, layout)
        except BadRecordError as error:
            return BadRow(place, str(error))

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class _Files(DataSource):
    def __init__(self, name: str, paths: Sequence[Path], others: Sequence[Path] = ()) -> None:
        super().__init__(name)
        self._paths = paths
        if others:
            self._warn(f"{name}: {len(others):,} left out as not data: {listed([path.name for path in others])}.")
        # With their folders, since splits are often told apart by those alone.
        root = os.path.commonpath([path.absolute().parent for path in paths])
        held_out = [short for path in paths if _HELD_OUT_NAME.search(short := os.path.relpath(path, root))]
        if 0 < len(held_out) < len(paths):
            self._warn(f"{name} includes {listed(held_out)}. If that is held-out data, leave it out with a glob.")

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in self._paths:
            with refusing_unreadable(path), path.open("rb") as file:
                digest.update(suffix_of(path).encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _parts(self, asked: Collection[str]) -> Iterator[tuple[Path, Iterator[Row]]]:
        return ((path, read_rows(path, asked, self._warn)) for path in self._paths)


class _Hub(DataSource):
    @cached_property
    def _dataset(self) -> Any:
        return load_from_hub(self.name)

    def fingerprint(self) -> str:
        # The library's own fingerprint covers the revision, the subset and the split.
        return hashlib.sha256(f"{self.name} {self._dataset._fingerprint}".encode()).hexdigest()  # noqa: SLF001

    def _parts(self, asked: Collection[str]) -> Iterator[tuple[Path, Iterator[Row]]]:
        yield Path(self.name), ((0, without_padding(row)) for row in self._dataset)


def open_data_source(name: str) -> DataSource:
    """A file, a folder, a glob, or a data set on the hub as owner/name[:subset][:split]."""
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    with refusing_unreadable(path):
        if path.is_file():
            return _Files(name, [path])
        if path.exists() and not path.is_dir():
            raise RefusedError(f"Cannot read {name}: data is read more than once, so it must be an ordinary file.")
        paths, others = find_files(str(path)) if name else ([], [])
    if paths:
        return _Files(name, paths, others)
    if others or (name and path.is_dir()):
        found = f" It has {listed([other.name for other in others])}." if others else ""
        raise RefusedError(f"Cannot read {name}: it has no file named as {FORMATS}.{found}")
    if is_hub_name(name):
        return _Hub(name)
    raise RefusedError(f"Cannot read {name}: no such file or folder.")
