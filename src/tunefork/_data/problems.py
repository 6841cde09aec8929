"""Bad records: the code that finds one knows the cause, and its caller knows the place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tunefork._core.errors import RefusedError


class BadRecordError(Exception):
    """Why one record cannot be used, as the rest of a sentence that begins with its place."""


class PassingError(BadRecordError):
    """The cause may be gone at the next attempt, as when an image's server is down."""


@dataclass(frozen=True, slots=True)
class Place:
    path: Path
    line: int
    """From 1; 0 where the format has no lines."""
    row: int
    """From 0, across all the files of a source."""

    def __str__(self) -> str:
        if not self.line:
            return f"record {self.row + 1}"
        # The record's number helps only where the line does not tell it, as in an array on one line.
        record = "" if self.line == self.row + 1 else f" (record {self.row + 1})"
        return f"line {self.line}{record}"


@dataclass(frozen=True, slots=True)
class BadRow:
    """A record that cannot be used, in a file that can be read on."""

    place: Place
    cause: str
    values: object = field(default=None, compare=False)
    """The record, as far as it could be read."""

    def __str__(self) -> str:
        return f"{self.place.path}, {self.place}: {self.cause}"


@contextmanager
def refusing_at(place: Place) -> Iterator[None]:
    try:
        yield
    except BadRecordError as error:
        raise RefusedError(str(BadRow(place, str(error)))) from None


def kind_of(value: object) -> str:
    """A value's type in JSON's words."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    kinds: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
    if isinstance(value, int | float):
        return "a number"
    return kinds.get(type(value), f"a value of type {type(value).__name__}")


def refusal_of(bad: BadRow) -> RefusedError:
    return RefusedError(f"{str(bad).removesuffix('.')}. To go on without such rows, add --skip-bad-rows.")
