"""The rows of CSV and TSV files."""

import csv
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice, repeat
from pathlib import Path

from tunefork._data.problems import BadRecordError
from tunefork._data.readers.headers import Header, find_header
from tunefork._data.readers.streams import MAX_RECORD_CHARACTERS, Row, too_large
from tunefork._data.schema.columns import KNOWN_NAMES, listed, plain_name

_LINES_JUDGED = 30


def read_table(
    path: Path,
    lines: Iterator[tuple[int, str]],
    kind: str,
    asked: Collection[str],
    warn: Callable[[str], None],
    texts: str | None = None,
) -> Iterator[Row]:
    """`kind` is CSV or TSV, as the file's name suggests, or else a workbook, whose `lines` are certainly CSV."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    first = _first_lines(lines)
    if not any(text.strip() for _, text in first):
        return
    is_sheet = kind == "workbook"
    header = find_header(path, [text for _, text in first], "\t" if kind == "TSV" else ",", asked, is_sheet, texts)
    if header.unread:
        warn(f"{path}: taken for a title or header, and not read as data: {listed(header.unread)}.")
    if header.cells is None:
        top = next(csv.reader([first[header.lines_before_data][1]], delimiter=header.delimiter), [])
        if KNOWN_NAMES.intersection(map(plain_name, top)):
            warn(f"{path}: its first row, {listed(top)}, is read as data. If it is a header, give --columns its names.")
    width = len(header.names)
    repeated_header = [plain_name(cell) for cell in header.cells or ()]
    doubtful: list[int] = []
    for line, cells in _rows(_Lines(path, chain(first[header.lines_before_data :], lines)), header, doubtful):
        if isinstance(cells, BadRecordError):
            yield line, cells
        elif not any(map(str.strip, cells)) or _is_same(cells, repeated_header):
            continue
        elif (len(cells) < width and not is_sheet) or any(map(str.strip, cells[width:])):
            yield line, _ragged(len(cells), header)
        else:
            yield line, dict(zip(header.names, chain(cells, repeat("")), strict=False))
    if doubtful:
        warn(
            f"{path}: in {len(doubtful):,} of the rows, quotes join lines that could each be a row, first at line "
            f"{doubtful[0]}. They are read as one row. Remove the quotes if they are stray."
        )


def _first_lines(lines: Iterator[tuple[int, str]]) -> list[tuple[int, str]]:
    first, size = [], 0
    for line in islice(lines, _LINES_JUDGED):
        first.append(line)
        size += len(line[1])
        if size > MAX_RECORD_CHARACTERS:
            break
    return first


class _Lines:
    """Feeds the csv module, and can feed it again the lines that a stray quote swallowed."""

    def __init__(self, path: Path, lines: Iterator[tuple[int, str]]) -> None:
        self.taken: list[tuple[int, str]] = []
        self._path = path
        self._lines = lines
        self._again: deque[tuple[int, str]] = deque()
        self._size = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines)
        self.taken.append(line)
        self._size += len(line[1])
        if self._size > MAX_RECORD_CHARACTERS:
            raise too_large(self._path, self.taken[0][0])
        return line[1]

    def begin_row(self) -> None:
        self.taken.clear()
        self._size = 0

    def give_back_all_but_first(self) -> None:
        self._again.extendleft(reversed(self.taken[1:]))


def _rows(lines: _Lines, header: Header, doubtful: list[int]) -> Iterator[tuple[int, list[str] | BadRecordError]]:
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=header.is_spaced)
    # Many programs write tabs between cells and never quote, so there a quote that fits no rule is only text.
    may_be_unquoted = header.delimiter == "\t"
    while True:
        lines.begin_row()
        cells: list[str] | BadRecordError
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            lines.give_back_all_but_first()
            cells = _bare_cells(lines.taken[0][1])
            if not may_be_unquoted or len(cells) != len(header.names):
                cells = BadRecordError(
                    'a quote opens a cell and does not close it at the cell\'s end. Write a quote inside a cell as "".'
                )
        else:
            may_be_rows = len(lines.taken) > 1 and all(_is_whole_row(text, header) for _, text in lines.taken)
            if may_be_rows and not may_be_unquoted:
                # Prose has commas, so between commas this is as likely to be meant.
                doubtful.append(lines.taken[0][0])
            elif may_be_rows:
                cells = BadRecordError(
                    f"quotes join the lines up to {lines.taken[-1][0]} into one row, though each could be a row of "
                    "its own. Remove the quotes if they are stray, or save the file as CSV."
                )
        yield lines.taken[0][0], cells


def _bare_cells(line: str) -> list[str]:
    return line.rstrip("\n").split("\t")


def _is_whole_row(line: str, header: Header) -> bool:
    """A line that begins with the delimiter is more likely indented text."""
    cells = line.split(header.delimiter)
    return len(cells) == len(header.names) > 1 and bool(cells[0].strip())


def _is_same(cells: list[str], header: list[str]) -> bool:
    """Files that were joined repeat their header."""
    return (
        len(header) > 1
        and all(plain_name(cell.lstrip("\ufeff")) == name for cell, name in zip(cells, header, strict=False))
        and len(cells) >= len(header)
    )


def _ragged(count: int, header: Header) -> BadRecordError:
    cause = f"the row has {count} cell{'s' * (count != 1)}, but the table has {len(header.names)} columns."
    return BadRecordError(f"{cause} A cell that holds {header.delimiter!r} or a line break must be in double quotes.")
