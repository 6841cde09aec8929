"""Where records come from (files, folders, globs and the hub), and whether a method can learn from them."""

import hashlib
import json
import pickle
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._core.files import cache_folder
from tunefork._core.sequences import Takes
from tunefork._data.hub import HubSplit, is_hub_name
from tunefork._data.problems import BadRecordError, BadRow, Place
from tunefork._data.readers.files import (
    FORMATS,
    TABLES,
    find_files,
    format_of,
    held_out_names,
    is_named_as_text,
    read_rows,
    suffix_of,
    unread_data,
)
from tunefork._data.readers.streams import Row, refusing_unreadable
from tunefork._data.schema.columns import Layout, columns_option, listed
from tunefork._data.schema.images import IMAGE_SUFFIXES
from tunefork._data.schema.nesting import Values
from tunefork._data.schema.reading import EVERY_NAME, Reading
from tunefork._data.schema.records import Conversation, Document, Pair, Prompt, Record
from tunefork._data.schema.rows import RowReader
from tunefork._data.schema.texts import TextReader, Texts


class DataSource(ABC):
    def __init__(self, name: str, reading: Reading) -> None:
        self.name, self.reading = name, reading
        self.paths: Sequence[Path] = ()
        self._fingerprint: str | None = None
        self.warnings: list[str] = []
        """What is there but is not read, such as a folder's other files. Complete once the records are read."""
        self.layout: Layout | None = None
        """That of the first record, once it has been read."""
        self.unused_columns: dict[str, None] = {}
        self.margin_columns: dict[str, None] = {}
        self.label_columns: dict[str, None] = {}

    def fingerprint(self) -> str:
        """Of the contents when it was first asked for. Taking it reads them all."""
        self._fingerprint = self._fingerprint or self._digest()
        return self._fingerprint

    @abstractmethod
    def _digest(self) -> str: ...

    @abstractmethod
    def _parts(self) -> Iterator[tuple[Path, str, Iterator[Row]]]:
        """Each file, its format and its rows."""

    def read_for(self, model_takes_images: bool) -> None:
        self.reading = replace(self.reading, model_takes_images=model_takes_images)

    def records(self, as_prompts: bool = False) -> Iterator[Record | BadRow]:
        """One item for each record, as it is read. `as_prompts` makes a prompt of every record but a document."""
        return (record for _, record in self.rows_and_records(as_prompts))

    def rows_and_records(self, as_prompts: bool = False) -> Iterator[tuple[Values, Record | BadRow]]:
        """Each record after its columns, as JSON Lines would have to hold them. A row that is unreadable has none."""
        row = 0
        first: tuple[Path, Layout] | None = None
        for path, kind, rows in self._parts():
            reader, first_row = RowReader(self.reading, as_prompts, kind in TABLES, self._warn), row
            for line, values in ((line, each) for line, whole in rows for each in reader.split(whole)):
                place, is_first = Place(path, line, row), reader.layout is None
                row += 1
                record: Record | BadRow
                given = dict(values) if isinstance(values, dict) else {}
                try:
                    if isinstance(values, BadRecordError):
                        raise values
                    record = reader.record(place, values)
                    if kind in TABLES:
                        given |= reader.parsed_only_in_tables(given, values)
                except BadRecordError as error:
                    record = BadRow(place, str(error), values)
                if is_first and reader.layout:
                    first = first or (path, reader.layout)
                    self.layout = first[1]
                    self._check_layout(path, reader.layout, *first)
                yield given, record
            self.unused_columns |= reader.unused
            self.margin_columns |= {reader.margin_column: None} if reader.margin_column else {}
            if reader.lacks_named_images:
                raise RefusedError(f"--columns names {self.reading.image_column!r}, and no record of {path} has it.")
            if row == first_row:
                self._warn(f"{path} holds no records.")
        if not row:
            raise RefusedError(f"{self.name} holds no records.")

    def texts(self) -> Iterator[Texts | BadRow]:
        """In place of `records`, for a source that is read as `Reading.texts`."""
        row = 0
        for path, kind, rows in self._parts():
            reader, splitter = TextReader(self.reading), RowReader(Reading(), False, kind in TABLES, self._warn)
            for line, values in ((line, each) for line, whole in rows for each in splitter.split(whole)):
                place, row = Place(path, line, row), row + 1
                record: Texts | BadRow
                try:
                    if isinstance(values, BadRecordError):
                        raise values
                    record = reader.record(place, values)
                except BadRecordError as error:
                    record = BadRow(place, str(error), values)
                yield record
            self.unused_columns |= reader.unused
            self.label_columns |= dict.fromkeys(reader.label_columns)
        if not row:
            raise RefusedError(f"{self.name} holds no records.")

    def _check_layout(self, path: Path, layout: Layout, first_path: Path, first: Layout) -> None:
        if layout.contents != first.contents:
            raise RefusedError(
                f"{path} holds {layout.contents}, but {first_path} holds {first.contents}. "
                "Choose among the files with a glob, or give them as separate sources."
            )

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class _Files(DataSource):
    def __init__(self, name: str, reading: Reading, paths: Sequence[Path], others: Sequence[Path] = ()) -> None:
        super().__init__(name, reading)
        if (unread := unread_data(paths, others)) and EVERY_NAME not in reading.unused:
            raise RefusedError(
                f"{name} has {listed([path.name for path in unread])} beside other data files, which may hold more "
                "records or the same ones. Choose among the files with a glob, or give them as separate sources."
            )
        if others := [path for path in others if path.suffix.lower() not in IMAGE_SUFFIXES]:
            self._warn(f"{name}: {len(others):,} left out as not data: {listed([path.name for path in others])}.")
        self.paths = self._of_split(paths) if _path_of(name).is_dir() and reading.split != "all" else paths

    def _of_split(self, paths: Sequence[Path]) -> Sequence[Path]:
        """A folder that holds only one of the two kinds is read whole."""
        held_out = held_out_names(paths)
        if not 0 < len(held_out) < len(paths):
            return paths
        names = listed(list(held_out.values()))
        if self.reading.split == "held_out":
            self._warn(f"{self.name}: only the files that are named as held-out data are read: {names}.")
            return list(held_out)
        self._warn(f"{self.name}: {len(held_out):,} left out as held-out data: {names}. A glob reads every file.")
        return [path for path in paths if path not in held_out]

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with refusing_unreadable(path), path.open("rb") as file:
                digest.update(suffix_of(path).encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _parts(self) -> Iterator[tuple[Path, str, Iterator[Row]]]:
        for path in self.paths:
            kind = format_of(path, self.reading)
            yield path, kind, read_rows(path, kind, self.reading, self._warn)


class _Hub(DataSource):
    def __init__(self, name: str, reading: Reading) -> None:
        super().__init__(name, reading)
        self._saved: Path | None = None

    @cached_property
    def _split(self) -> HubSplit:
        return HubSplit(self.name)

    def _digest(self) -> str:
        if (dataset := self._split.dataset) is not None:
            # The library's own fingerprint covers the revision, the subset and the split.
            return hashlib.sha256(f"{self.name} {dataset._fingerprint}".encode()).hexdigest()  # noqa: SLF001
        # A slice is streamed once, and later passes read the rows that this digest is of.
        digest = hashlib.sha256()
        with refusing_unreadable(Path(self.name)), tempfile.NamedTemporaryFile(delete=False) as file:
            weakref.finalize(self, Path(file.name).unlink, missing_ok=True)
            for row in self._split.rows(self.reading.verbatim):
                digest.update(json.dumps(row, default=lambda value: pickle.dumps(value).hex()).encode())
                pickle.dump(row, file)
        self._saved = Path(file.name)
        return digest.hexdigest()

    def _parts(self) -> Iterator[tuple[Path, str, Iterator[Row]]]:
        rows = _unpickled(self._saved) if self._saved else self._split.rows(self.reading.verbatim)
        yield Path(self.name), "Arrow", ((0, row) for row in rows)


def _unpickled(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _path_of(name: str) -> Path:
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def open_data_source(name: str, reading: Reading | None = None) -> DataSource:
    """A file, a folder, a glob, or a data set on the hub as owner/name[:subset][:split], which may be sliced."""
    reading = reading or Reading()
    path = _path_of(name)
    with refusing_unreadable(path):
        if path.is_file():
            return _Files(name, reading, [path])
        if path.exists() and not path.is_dir():
            raise RefusedError(f"Cannot read {name}: data is read more than once, so it must be an ordinary file.")
        paths, others = find_files(str(path)) if name else ([], [])
    if paths:
        return _Files(name, reading, paths, others)
    if others or (name and path.is_dir()):
        found = f" It has {listed([other.name for other in others])}." if others else ""
        raise RefusedError(f"Cannot read {name}: it has no file named as {FORMATS}.{found}")
    if is_hub_name(name):
        return _Hub(name, reading)
    if path.is_relative_to(cache_folder().absolute()):
        raise RefusedError("The records that were given in Python have left the cache. Give them again, as data=.")
    raise RefusedError(f"Cannot read {name}: no such file or folder.")


_PAIRS = "a chosen and a rejected reply"
_NAME_PAIR = "--columns chosen=NAME,rejected=NAME"


def objection(record: Record, takes: Takes) -> str | None:
    """Why a method that `takes` this cannot use the record, and what the user can do."""
    if takes == "prompts":
        return _against_document(record) if isinstance(record, Document) else None
    if takes == "replies":
        return _against_judged_or_unanswered(record)
    if isinstance(record, Pair) or (takes == "labels" and _is_labelled(record)):
        return None
    needs, option = {
        "pairs": (f"dpo takes {_PAIRS}", _NAME_PAIR),
        "whole_pairs": (f"reward takes {_PAIRS}", _NAME_PAIR),
        "labels": ("kto takes replies labelled good or bad, or pairs", f"--columns label=NAME or {_NAME_PAIR}"),
    }[takes]
    if isinstance(record, Document):
        has, command = "it is plain text", "sft"
    elif isinstance(record, Prompt):
        has, command = "it has a prompt and no reply", "grpo or ppo"
    elif _is_labelled(record):
        has, command = "it has one reply, labelled good or bad", "kto"
    else:
        has, command = "it has one reply, with no label", "sft"
    return f"{has}, and {needs}. Train it with {command}, or if other columns hold what is missing, add {option}"


def lacks_reply(record: Record | BadRow) -> bool:
    if isinstance(record, Conversation):
        return all(message["role"] != "assistant" for message in record.messages)
    return isinstance(record, Prompt)


def _is_labelled(record: Record) -> bool:
    return isinstance(record, Conversation) and record.label is not None


def _against_judged_or_unanswered(record: Record) -> str | None:
    if isinstance(record, Pair):
        cause = f"it has {_PAIRS}, and sft takes one reply. Train it with dpo, kto or reward"
        return f"{cause}, or to train on the chosen ones, add {record.sft_hint}"
    if isinstance(record, Prompt):
        cause = "it has a prompt and no reply, and sft takes replies. Train it with grpo or ppo"
        return f"{cause}, or if a column holds the reply, add {record.sft_hint}"
    if isinstance(record, Conversation) and _is_labelled(record):
        cause = "its reply is labelled good or bad, and sft takes no labels. Train it with kto"
        return f"{cause}, or to train on every reply, the bad ones too, add {record.sft_hint}"
    return None


def _against_document(record: Document) -> str:
    cause = "it is plain text, and prompts are needed here."
    if is_named_as_text(record.place.path):
        return f"{cause} For one prompt a line, make the first line the word prompt and add --columns prompt=prompt"
    return f"{cause} To use the texts as prompts, add {columns_option({'prompt': record.column})}"
