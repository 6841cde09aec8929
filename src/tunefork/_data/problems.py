"""Bad records: the code that finds one knows the cause, and its caller knows the place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tunefork._errors import RefusedError


class BadRecordError(Exception):
    """Why one record cannot be used, as the rest of a sentence that begins with its place."""


@dataclass(frozen=True, slots=True)
class Place:
    path: Path
    line: int
    row: int

    def __str__(self) -> str:
        # The record's number helps only where the line does not tell it, as in an array on one line.
        record = "" if self.line == self.row + 1 else f" (record {self.row + 1})"
        return f"line {self.line}{record}"


@contextmanager
def refusing_at(place: Place) -> Iterator[None]:
    try:
        yield
    except BadRecordError as error:
        raise RefusedError(f"{place.path}, {place}: {error}") from None


def kind_of(value: object) -> str:
    """A value's type in JSON's words."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    kinds: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
    return kinds.get(type(value), "a number")
