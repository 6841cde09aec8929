"""The values in a JSON array, in JSON Lines or in a run of indented objects, each with its place."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunefork._data.problems import BadRecordError, Place, refusing_at
from tunefork._errors import RefusedError

_SPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class _SpelledFloat(float):
    """A number that prints as the file spells it, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise BadRecordError(f"the key {repeated!r} appears more than once in one object. Keep one.")
    return values


# NaN is how a data frame writes an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=_SpelledFloat, parse_constant=lambda _: None
)


def read_json_file(path: Path) -> Iterator[tuple[Place, Any]]:
    text = _read_text(path)
    position = _skip_space(text, 0)
    if text[position : position + 1] not in ("", "[", "{"):
        raise RefusedError(
            f"{path} is not JSON or JSON Lines: it begins with {text[position : position + 40]!r}. "
            'Save it with one object a line, as in {"prompt": "...", "completion": "..."}.'
        )
    try:
        yield from _values(path, text, position)
    except json.JSONDecodeError as error:
        raise RefusedError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({_complaint(error)})."
        ) from None


def parse_embedded_json(text: str, what: str) -> Any:
    """The value in a string that itself holds JSON, as tool lists and arguments often do."""
    try:
        value, end = _decode(text, _skip_space(text, 0))
    except json.JSONDecodeError as error:
        raise BadRecordError(f"{what} is not valid JSON ({_complaint(error)}).") from None
    if text[end:].strip():
        raise BadRecordError(f"{what} goes on after the end of its JSON value.")
    return value


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}. Give a JSON or JSON Lines file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RefusedError(
            f"{path}, line {line}: not UTF-8 text. Save the file as JSON or JSON Lines in UTF-8."
        ) from None


def _values(path: Path, text: str, position: int) -> Iterator[tuple[Place, Any]]:
    row, line, counted_to = 0, 1, 0
    in_array = False
    while position < len(text):
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position = _skip_space(text, position + 1)
            continue
        line += text.count("\n", counted_to, position)
        counted_to = position
        place = Place(path, line, row)
        with refusing_at(place):
            try:
                value, position = _decode(text, position)
            except json.JSONDecodeError as error:
                if error.lineno == line:
                    raise
                # A record that is cut short fails only where the next one begins, so both lines are named.
                raise BadRecordError(
                    f"not valid JSON ({_complaint(error)} at line {error.lineno}, column {error.colno})."
                ) from None
        yield place, value
        row += 1
        position = _skip_space(text, position)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
    if in_array:
        raise json.JSONDecodeError("the file ends before the array's closing bracket", text, position)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
        if _SURROGATE_ESCAPE.search(text, start, end):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise BadRecordError("the record is nested too deeply.") from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadRecordError(f"{half} is half of a character (a lone surrogate). Remove or complete it.") from None
    except ValueError:  # Python's limit on the digits of an integer.
        raise BadRecordError("a number has too many digits. Put it in quotes.") from None
    return value, end


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _complaint(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
