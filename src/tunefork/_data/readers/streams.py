"""A file's bytes and lines, through gzip where its name says so, within limits."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from tunefork._core.errors import RefusedError, first_line

Row = tuple[int, Any]
"""The line where a record begins (0 if the format has none), and its value or the BadRecordError that it gave."""

MAX_RECORD_CHARACTERS = 64_000_000
MAX_EXPANSION = 700  # Text expands about 4 times, and one line repeated without end about 400 times.
_BLOCK = 1 << 20


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def too_large(path: Path, line: int) -> RefusedError:
    return RefusedError(
        f"{path}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it."
    )


@contextmanager
def refusing_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise RefusedError(f"Cannot read {path}: it is damaged, or is not gzip ({first_line(error)}).") from None
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with refusing_unreadable(path), path.open("rb") as stored:
        if not is_gzip(path):
            yield stored
            return
        with gzip.open(stored) as expanded:
            # A pass of its own takes a moment, where parsing a bomb up to the limit would take minutes.
            while expanded.read(_BLOCK):
                if expanded.tell() > max(MAX_RECORD_CHARACTERS, MAX_EXPANSION * stored.tell()):
                    raise RefusedError(
                        f"{path} expands to over {MAX_EXPANSION} times its size, which real data does not."
                    )
            expanded.seek(0)
            yield cast(IO[bytes], expanded)


def read_pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """The text line by line, with a very long line in several pieces. Every line ending becomes a newline."""
    line, encoding = 1, encoding or "utf-8"
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding=encoding) as text:
        try:
            piece = text.readline(_BLOCK).removeprefix("\ufeff")
            while piece:
                if "\0" in piece:
                    raise RefusedError(
                        f"{path}, line {line}: a NUL character, which text does not have. "
                        "Remove it, or if the file is in UTF-16, add --encoding utf-16."
                    )
                yield piece
                line += piece[-1] == "\n"
                piece = text.readline(_BLOCK)
        except UnicodeError as error:
            line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            raise RefusedError(
                f"{path}, line {line}: not {encoding.upper()} text. Name its encoding, as in --encoding cp1252 or "
                '--encoding utf-16, or save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).'
            ) from None


def read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each whole line, with its number."""
    number, line = 1, ""
    for piece in read_pieces(path, encoding):
        line += piece
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(path, number)
        if piece[-1] == "\n":
            yield number, line
            number, line = number + 1, ""
    if line:
        yield number, line


def read_whole_text(path: Path, encoding: str | None) -> Iterator[Row]:
    text = io.StringIO()
    for piece in read_pieces(path, encoding):
        text.write(piece)
        if text.tell() > MAX_RECORD_CHARACTERS:
            raise too_large(path, 1)
    yield 1, {"text": text.getvalue()}
