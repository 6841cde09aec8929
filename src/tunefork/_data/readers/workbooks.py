"""An Excel workbook's sheet as the CSV that a spreadsheet would save of it."""

import csv
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import IO, Any

from tunefork._core.errors import RefusedError, first_line
from tunefork._data.readers.streams import MAX_EXPANSION, MAX_RECORD_CHARACTERS, open_bytes
from tunefork._data.schema.columns import listed

_PLAIN_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
_AS_SPREADSHEETS_ROUND = Context(prec=400, rounding=ROUND_HALF_UP)
# The parsers of XML raise a SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, TypeError, ValueError)


def sheet_lines(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    """Each row with its number. The sheet is the one that was open when the file was saved, unless that is empty."""
    with open_bytes(path) as stream:
        try:
            yield from _lines(path, stream, warn)
        except _DAMAGE as error:
            raise RefusedError(
                f"Cannot read {path} as a workbook ({first_line(error)}). It may be damaged, or have a password."
            ) from None


def _lines(path: Path, stream: IO[bytes], warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    from openpyxl import load_workbook  # Slow to import, and most data does not need it.

    expanded = sum(entry.file_size for entry in zipfile.ZipFile(stream).infolist())
    if expanded > max(MAX_RECORD_CHARACTERS, MAX_EXPANSION * path.stat().st_size):
        raise RefusedError(f"{path} expands to over {MAX_EXPANSION} times its size, which real data does not.")
    with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it would lose on saving.
        book = load_workbook(stream, read_only=True, data_only=True)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state them wrongly, and rows would be lost.
    filled = [sheet for sheet in book.worksheets if any(each is not None for row in sheet.values for each in row)]
    if not filled:
        return
    chosen = book.active if book.active in filled else filled[0]
    if others := [sheet.title for sheet in filled if sheet is not chosen]:
        warn(f"{path}: only the sheet {chosen.title!r} is read, and not {listed(others)}. Save others as files.")
    for number, row in enumerate(chosen.iter_rows(), 1):
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(map(_shown, row))
        yield number, line.getvalue()


def _shown(cell: Any) -> str:
    value = cell.value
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
