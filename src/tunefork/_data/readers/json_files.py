"""The values in a JSON array, in JSON Lines or in a run of indented objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._data.json_values import complaint, decode, end_of
from tunefork._data.problems import BadRecordError
from tunefork._data.readers.streams import MAX_RECORD_CHARACTERS, Row, read_pieces, too_large

_START = re.compile(r"[^\s,\ufeff]")  # Files that were joined keep their byte-order marks.
_NEXT_LINE = re.compile(r"\n")
_OBJECT_ON_A_NEW_LINE = re.compile(r"\n(?=\{)")
# At the margin, or just after the brace that closes the object before.
_NEXT_INDENTED_OBJECT = re.compile(r"(?:(?<=\n)|(?<=\n\})|(?<=\n\}[ ,])|(?<=\n\}, ))\{")
_OPENS_INDENTED_OBJECT = re.compile(r"\{[ \t]*\n[ \t]")
_READ_AHEAD = 1 << 16
_LONGEST_TOKEN = 16  # Apart from strings; a surrogate pair takes 12 characters.


def read_json(path: Path, encoding: str | None) -> Iterator[Row]:
    window = _Window(path, encoding)
    first = window.next_character()
    if first == "[":
        yield from _arrays(window)
        return
    if first not in ("", "{") and not _OBJECT_ON_A_NEW_LINE.search(window.text):
        raise RefusedError(
            f"{path} is not JSON or JSON Lines: it begins with {window.text.lstrip()[:40]!r}. "
            "If it is a table or plain text, end its name in .csv, .tsv or .txt."
        )
    while window.next_character():
        line = window.line
        try:
            yield line, window.take_value()
        except BadRecordError as error:
            yield line, error
            is_indented = _OPENS_INDENTED_OBJECT.match(window.text, window.position)
            window.move_to(window.position + 1)
            window.skip_to(_NEXT_INDENTED_OBJECT if is_indented else _NEXT_LINE)


def _arrays(window: "_Window") -> Iterator[Row]:
    is_inside = False
    while character := window.next_character():
        line = window.line
        if character == ("]" if is_inside else "["):
            is_inside = not is_inside
            window.move_to(window.position + 1)
            continue
        try:
            yield line, window.take_value()
        except BadRecordError as error:  # In an array, nothing shows where the next record begins.
            raise RefusedError(f"{window.path}, line {line}: {error}") from None
    if is_inside:
        raise RefusedError(f"{window.path}, line {window.line}: the file ends before the array's closing bracket.")


class _Window:
    """The part of a file that holds the next value."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.text = ""
        self.position = 0
        self.line = 1
        self._pieces = read_pieces(path, encoding)
        self._dropped_columns = 0

    def next_character(self) -> str:
        """Moves to where the next value begins. Empty at the end of the file."""
        self.skip_to(_START)
        return self.text[self.position : self.position + 1]

    def skip_to(self, pattern: re.Pattern[str]) -> None:
        while not (match := pattern.search(self.text, self.position)):
            self.move_to(max(self.position, len(self.text) - 4))  # The last characters may begin a match.
            if not self._grow():
                break
        self.move_to(match.start() if match else len(self.text))

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def take_value(self) -> Any:
        """The next value, or the fault in a well-formed one. If its end cannot be found, raises and stays put."""
        while True:
            try:
                value, end = self._decode()
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - _LONGEST_TOKEN
                cause = self._explain(error)
                if not (may_go_on and self._grow()):
                    raise BadRecordError(cause) from None
            else:
                if end - self.position > MAX_RECORD_CHARACTERS:
                    raise too_large(self.path, self.line)
                self.move_to(end)
                return value

    def _decode(self) -> tuple[Any, int]:
        try:
            return decode(self.text, self.position)
        except BadRecordError as error:
            return error, end_of(self.text, self.position)

    def _explain(self, error: json.JSONDecodeError) -> str:
        # A record that is cut short fails only where the next one begins, so that line is named too.
        line = self.line + self.text.count("\n", self.position, error.pos)
        where = f"column {self._column(error.pos) + 1}"
        return f"not valid JSON ({complaint(error)} at {where if line == self.line else f'line {line}, {where}'})."

    def _column(self, position: int) -> int:
        newline = self.text.rfind("\n", 0, position)
        return position - newline - 1 if newline >= 0 else self._dropped_columns + position

    def _grow(self) -> bool:
        """Drops what has been read and doubles the rest. False at the end of the file."""
        kept = self.text[self.position :]
        if len(kept) > MAX_RECORD_CHARACTERS:
            raise too_large(self.path, self.line)
        wanted = max(_READ_AHEAD, min(len(kept), MAX_RECORD_CHARACTERS - len(kept)))
        pieces = [kept]
        for piece in self._pieces:
            pieces.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if len(pieces) == 1:
            return False
        self._dropped_columns = self._column(self.position)
        self.text, self.position = "".join(pieces), 0
        return True
