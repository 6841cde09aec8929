"""Writing to the terminal, where users' text must stay text."""

import json
import re
from collections.abc import Callable
from time import monotonic
from typing import Any

from rich.console import Console
from rich.text import Text

# Control characters but tab and newline, the marks that reorder text, and surrogates, which cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Console(Console):
    said_at = 0.0
    has_passing_line = False

    def on_broken_pipe(self) -> None:
        """rich would end the program."""
        raise BrokenPipeError


stdout = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """`text` with whatever a terminal would act on spelled out as an escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def fit_for_stdout(text: str) -> str:
    """`printable`, with escapes also for the letters that a pipe's encoding lacks."""
    return printable(text).encode(stdout.encoding, "backslashreplace").decode(stdout.encoding)


def say(message: str, style: str | None = None) -> None:
    """Tell the user of progress or trouble."""
    erase_passing_line()
    stderr.print(printable(message), style=style)
    stderr.said_at = monotonic()


def say_in_passing(message: str) -> None:
    """For a terminal. The next message takes its place."""
    if not stderr.quiet:
        fitted = Text(printable(message))
        fitted.truncate(stderr.width - 1)
        # A line that wrapped could not be erased.
        print(f"\x1b[2K{fitted.plain}", end="\r", file=stderr.file, flush=True)
        stderr.has_passing_line = True


def erase_passing_line() -> None:
    if stderr.has_passing_line:
        stderr.has_passing_line = False
        print("\x1b[2K", end="", file=stderr.file, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}", style="yellow")


def write(text: str) -> None:
    """At once, and not through rich, which would turn a reply's tabs into spaces."""
    erase_passing_line()
    stdout.file.write(fit_for_stdout(text))
    stdout.file.flush()


def write_table(rows: list[list[str]]) -> None:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        write("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) + "\n")


def show(result: dict[str, Any], as_json: bool, print_for_people: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Prints a command's result, and returns it."""
    erase_passing_line()
    if as_json:
        stdout.print(json.dumps(result, indent=2))
    else:
        print_for_people(result)
    return result
