"""A workbook's sheet, as the CSV that a spreadsheet would save."""

import csv
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tunefork._core.errors import RefusedError, first_line
from tunefork._data.readers.streams import MAX_EXPANSION, MAX_RECORD_CHARACTERS, open_bytes
from tunefork._data.schema.columns import KNOWN_NAMES, listed, plain_name
from tunefork._data.schema.reading import EVERY_NAME, Reading

_ROWS_JUDGED = 30
_PLAIN_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
_AS_SPREADSHEETS_ROUND = Context(prec=400, rounding=ROUND_HALF_UP)
# The parsers of XML raise a SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, TypeError, ValueError)


def sheet_lines(path: Path, reading: Reading, warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    """Each row with its number."""
    with open_bytes(path) as stream:
        try:
            yield from _lines(path, stream, reading, warn)
        except _DAMAGE as error:
            raise RefusedError(
                f"Cannot read {path} as a workbook ({first_line(error)}). It may be damaged, or have a password."
            ) from None


def _lines(path: Path, stream: IO[bytes], reading: Reading, warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    from openpyxl import load_workbook  # Slow to import, and most data does not need it.

    expanded = sum(entry.file_size for entry in zipfile.ZipFile(stream).infolist())
    if expanded > max(MAX_RECORD_CHARACTERS, MAX_EXPANSION * path.stat().st_size):
        raise RefusedError(f"{path} expands to over {MAX_EXPANSION} times its size, which real data does not.")
    with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it would lose on saving.
        book, formulas = (load_workbook(stream, read_only=True, data_only=each) for each in (True, False))
    for sheet in (*book.worksheets, *formulas.worksheets):
        sheet.reset_dimensions()  # Some programs state them wrongly, and rows would be lost.
    filled = [sheet for sheet in book.worksheets if any(each is not None for row in sheet.values for each in row)]
    if not filled:
        return
    chosen = _choose(path, filled, book.active if book.active in filled else filled[0], reading)
    if (others := [sheet.title for sheet in filled if sheet is not chosen]) and not reading.sheet:
        warn(f"{path}: only the sheet {chosen.title!r} is read, and not {listed(others)}.")
    written = chosen if reading.verbatim.listed else formulas[chosen.title]
    for number, rows in enumerate(zip(chosen.iter_rows(), written.iter_rows(), strict=True), 1):
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(map(_shown, *rows))
        yield number, line.getvalue()


def _choose(path: Path, sheets: list[Any], active: Any, reading: Reading) -> Any:
    """The sheet that --columns names, or else the only one with a header."""
    titles = [sheet.title for sheet in sheets]
    if reading.sheet:
        if named := [sheet for sheet in sheets if plain_name(sheet.title) == plain_name(reading.sheet)]:
            return named[0]
        raise RefusedError(f"{path} has nothing on a sheet {reading.sheet!r}. Its sheets are {listed(titles)}.")
    wanted = {plain_name(name.partition(".")[0]) for name in reading.asked}

    def names_in_header(sheet: Any) -> int:
        """Up to two. Below the first row, one alone may be a cell of notes."""
        rows = ({plain_name(str(cell)) for cell in row if cell} for row in islice(sheet.values, _ROWS_JUDGED))
        counts = [len(row & (wanted | KNOWN_NAMES)) if wanted <= row else 0 for row in rows if row]
        return 2 if any(count > 1 for count in counts) else sum(counts[:1])

    is_positional = any(map(str.isdecimal, wanted))
    scores = [0 if is_positional else names_in_header(sheet) for sheet in sheets]
    likely = [sheet for sheet, score in zip(sheets, scores, strict=True) if score == max(scores)]
    if len(likely) == 1:
        return likely[0]
    if EVERY_NAME in reading.unused:
        return active
    raise RefusedError(
        f"{path}: each of the sheets {listed([sheet.title for sheet in likely])} could hold the data. "
        f"Name one, as in {reading.option_with('sheet', likely[0].title)}"
    )


def _shown(cell: Any, written: Any) -> str:
    """`written` is the same cell with its formula in the place of its value."""
    value = cell.value
    # A script that writes a formula saves no value for it. One whose value is empty text has another type.
    if value is None and written.data_type == "f" and cell.data_type == "n":
        return "#UNCALCULATED!"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    # Excel spells a carriage return in this way, and a text file's line endings are all read as newlines.
    return "" if value is None else re.sub(r"(?:_x000D_|\r)\n?", "\n", str(value))


def _number(value: float, number_format: str) -> str:
    general = str(value) if isinstance(value, int) else f"{value:.15g}"
    if not (form := _PLAIN_FORMAT.fullmatch(number_format)):
        return general
    decimals, percent = len(form["decimals"] or ""), form["percent"] or ""
    exact = Decimal(general) * (100 if percent else 1)
    rounded = exact.quantize(Decimal(1).scaleb(-decimals), context=_AS_SPREADSHEETS_ROUND)
    width = len(form["digits"]) + (decimals + 1 if decimals else 0)
    return f"{rounded:0{width}{',' if form['grouped'] else ''}f}{percent}"
