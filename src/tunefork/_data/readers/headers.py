"""How a table is laid out, judged from its first lines: the delimiter, the header and what stands above it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunefork._core.errors import RefusedError
from tunefork._data.schema.columns import KNOWN_NAMES, columns_option, image_names_in, listed, plain_name
from tunefork._data.schema.texts import TEXT_NAMES

_DELIMITERS = ",\t;|"
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*$', re.IGNORECASE)
_LIKE_A_NAME = re.compile(r"[^\W\d][\w .-]{0,29}")
_INDENTED = re.compile(r"(\(?\w{1,4}[.)][\d.]*|[A-Z][A-Z .]+:?|\w+:|[-*•])?\t")
_LINES_OF_TITLE = 5

_Rows = list[list[str]]


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    """A column with no name has its position for one."""
    cells: list[str] | None
    """The header as it is written; None if there is none."""
    lines_before_data: int
    unread: list[str]
    """The lines above the data that might have been meant as data."""
    is_spaced: bool = False
    """A space follows each delimiter, as when a table is typed."""


def names_columns(line: str) -> bool:
    """Whether it is surely a header, with two known names among its cells. A title has a space after its comma."""
    cells = (_split(line, delimiter) for delimiter in _DELIMITERS if delimiter in line)
    return any(len(KNOWN_NAMES.intersection(cell.rstrip().lower() for cell in row)) > 1 for row in cells)


def looks_like_table(lines: Sequence[str]) -> bool:
    """Of a text file's first lines that are not blank."""
    if any(map(names_columns, lines[:_LINES_OF_TITLE])):
        return True
    # Text has tabs too: at the start of a line, and after the number of a clause or the name of a speaker.
    tabs = Counter(line.count("\t") for line in lines if "\t" in line.strip() and not _INDENTED.match(line))
    if max(tabs.values(), default=0) >= max(2, len(lines) / 2):
        return True
    for delimiter in _DELIMITERS:
        first, *rows = (_split(line, delimiter) for line in lines)
        is_header = len(first) > 1 and all(map(str.isidentifier, first))
        if is_header and rows and all(len(row) == len(first) for row in rows):
            return True
    return False


def find_header(
    path: Path,
    lines: Sequence[str],
    usual_delimiter: str,
    asked: Collection[str],
    is_certain: bool = False,
    texts: str | None = None,
) -> Header:
    """`asked` are the columns in --columns: names, or positions where there is no header. See `Reading.texts`."""
    declared = _DECLARATION.match(lines[0])
    if declared:
        lines = ["", *lines[1:]]
    delimiters = [declared[1]] if declared else dict.fromkeys(usual_delimiter + _DELIMITERS * (not is_certain))
    readings = {delimiter: [_split(line, delimiter) for line in lines] for delimiter in delimiters}
    if asked and all(column.isdecimal() for column in asked):
        return _by_position(lines, readings, usual_delimiter)

    wanted = KNOWN_NAMES | {plain_name(name) for path in asked for name in (path, path.partition(".")[0])}
    wanted |= {*TEXT_NAMES} if texts else set()
    scores = {
        (delimiter, at): _score(rows, at, wanted) for delimiter, rows in readings.items() for at in range(len(rows))
    }
    delimiter, at = max(scores, key=scores.__getitem__)
    if not scores[delimiter, at]:
        delimiter = _steadiest(readings, usual_delimiter)
        rows = readings[delimiter]
        at = next((at for at, row in enumerate(rows) if len(_filled(row)) >= min(2, _width(rows))), 0)
        if not asked and image_names_in(path).isdisjoint(map(plain_name, rows[at])):
            raise _no_header(path, at + 1, rows[at], texts)
    cells = readings[delimiter][at]
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    names = [cell.strip() or str(position) for position, cell in enumerate(cells)]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and plain_name(name) in wanted]:
        raise RefusedError(f"{path}, line {at + 1}: the header has {listed(repeated)} more than once. Keep one.")
    is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and not cells[0].startswith(" ")
    if is_spaced:
        names = [name.strip('"') for name in names]
    unread = [line.strip() for line, row in zip(lines[:at], readings[delimiter], strict=False) if _filled(row)]
    return Header(delimiter, names, cells, at + 1, unread, is_spaced)


def _by_position(lines: Sequence[str], readings: dict[str, _Rows], usual_delimiter: str) -> Header:
    delimiter = _steadiest(readings, usual_delimiter)
    rows = readings[delimiter]
    names = [str(position) for position in range(_width(rows))]
    at = next((at for at, row in enumerate(rows) if _filled(row)), 0)
    # A data frame writes the positions themselves above columns that have no names.
    if rows[at] == names or len(KNOWN_NAMES.intersection(map(plain_name, rows[at]))) > 1:
        return Header(delimiter, names, rows[at], at + 1, [lines[at].strip()])
    return Header(delimiter, names, None, at, [])


def _score(rows: _Rows, at: int, wanted: Collection[str]) -> int:
    """How many wanted names the row has. One alone may be a cell of data, so then only a title may precede it."""
    score = len({name for cell in rows[at] if (name := plain_name(cell).strip('"')) in wanted})
    if score == 1 and any(len(_filled(row)) >= len(_filled(rows[at])) for row in rows[:at]):
        return 0
    return score


def _steadiest(readings: dict[str, _Rows], usual_delimiter: str) -> str:
    """The delimiter that splits the most lines into one number of cells."""

    def steadiness(delimiter: str) -> float:
        width = _width(readings[delimiter])
        lines = sum(len(row) == width for row in readings[delimiter]) if width > 1 else 0
        return lines * (1.5 if delimiter == usual_delimiter else 1)

    return max(readings, key=steadiness)


def _width(rows: _Rows) -> int:
    widths = Counter(len(row) for row in rows if _filled(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])


def _filled(row: Sequence[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def _no_header(path: Path, line: int, cells: Sequence[str], texts: str | None) -> RefusedError:
    usual = ("text", "label") if texts == "classes" else ("query", "positive") if texts else ("prompt", "completion")
    roles = usual if len(cells) > 1 else ("text",)

    def option(columns: Sequence[str]) -> str:
        return columns_option(dict(zip(roles, columns, strict=False)))

    names = [cell.strip() for cell in _filled(cells)]
    ways = [f"{option(['0', '1'])} (positions from 0) if the file has no header"]
    if all(map(_LIKE_A_NAME.fullmatch, names)):
        ways.append(f"{option(names)} if that row is the header")
    if ".txt" in path.name.lower():
        ways.append("--columns text=text if the file is one document, and no table")
    return RefusedError(
        f"{path}, line {line}: the first row is {listed(cells)}, which names no known column. "
        f"Say which is which, as in {', or '.join(ways)}."
    )
