"""One JSON value, decoded and encoded without silent changes."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from tunefork._data.problems import BadRecordError

MAX_DEPTH = 64

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"the record is nested too deeply: the limit is {MAX_DEPTH} levels."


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
        raise BadRecordError(f"the key {repeated!r:.60} appears more than once in one object. Keep one.")
    return values


# NaN is how a data frame writes an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=_SpelledFloat, parse_constant=lambda _: None
)
_LENIENT_DECODER = json.JSONDecoder(parse_int=str)
_ENCODERS = {ascii_only: json.JSONEncoder(ensure_ascii=ascii_only) for ascii_only in (False, True)}


def decode(text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Raises JSONDecodeError, or BadRecordError if the syntax is right."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH:
            _refuse_deep(value)
        if _SURROGATE_ESCAPE.search(text, start, end):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise BadRecordError(_TOO_DEEP) from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadRecordError(f"{half} is half of a character (a lone surrogate). Remove or complete it.") from None
    except ValueError:  # Python's limit on the digits of an integer.
        raise BadRecordError("a number has too many digits. Put it in quotes.") from None
    return value, end


def encode(value: object, as_text: Callable[[object], str], ascii_only: bool = False) -> str:
    """One line, with each number as its file spelled it. `as_text` is for the types that JSON lacks."""
    plain = _ENCODERS[ascii_only].encode

    def text(item: object) -> str:
        if isinstance(item, str | int | None):
            return plain(item)
        if isinstance(item, dict):
            return "{" + ", ".join([f"{plain(str(key))}: {text(each)}" for key, each in item.items()]) + "}"
        if isinstance(item, list | tuple):
            return "[" + ", ".join(map(text, item)) + "]"
        if isinstance(item, float):
            return "null" if math.isnan(item) else str(item).replace("inf", "1e999")
        return plain(as_text(item))

    return text(value)


def end_of(text: str, start: int) -> int:
    """Where a value ends that `decode` found fault with."""
    try:
        return _LENIENT_DECODER.raw_decode(text, start)[1]
    except RecursionError:
        raise BadRecordError(_TOO_DEEP) from None


def parse_embedded_json(text: str, what: str) -> Any:
    """The value in a string that itself holds JSON, as tool lists and arguments often do."""
    text = text.strip()
    try:
        value, end = decode(text, 0)
    except json.JSONDecodeError as error:
        raise BadRecordError(f"{what} is not valid JSON ({complaint(error)}).") from None
    if end < len(text):
        raise BadRecordError(f"{what} goes on after the end of its JSON value.")
    return value


def complaint(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")


def _refuse_deep(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        items = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else _items(outer)))
        level = [item for item in items if isinstance(item, dict | list)]
        if not level:
            return
    raise BadRecordError(_TOO_DEEP)


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []
