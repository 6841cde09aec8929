"""A notebook's cells as plain Python, with every line still in its place."""

import json
import re
from pathlib import Path
from textwrap import dedent

from tunefork._commands.audit.sources import parse

# A shell escape or a magic, perhaps assigned; a request for help; or a common magic without its percent sign.
_COMMAND = re.compile(r"\s*(([\w.,() ]+=\s*)?[!%]|\?|[\w.*]+\?+\s*$|(pip|conda|cd|ls|cat|mkdir|rm|env)\s)")
_TIMED_STATEMENT = re.compile(r"(\s*)(%(?:time|timeit|prun)(?:\s+-[nrp]\s*\d+|\s+-\w+)*\s+)(.*)")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)")
_MAGICS_OVER_PYTHON = ("time", "timeit", "capture", "prun", "debug", "python", "python3")
_MAGICS_OVER_SHELL = ("bash", "sh", "script", "system", "sx")


def code_cells(path: Path) -> dict[int, str]:
    """Each code cell's text, by its place among all cells, from 1. Empty for a notebook in another language."""
    notebook = json.loads(path.read_bytes())
    try:
        if notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower() != "python":
            return {}
        cells = enumerate(notebook["cells"], 1)
        texts = {number: "".join(cell["source"]) for number, cell in cells if cell["cell_type"] == "code"}
    except (AttributeError, KeyError, TypeError):
        raise ValueError("not a notebook of format 4") from None
    return {number: re.sub(r"\r\n?", "\n", text) for number, text in texts.items()}


def split_cell(cell: str) -> tuple[str, dict[int, str]]:
    """The cell's Python, and by line number the commands that were taken out of it."""
    lines = dedent(cell).split("\n")
    if magic := _CELL_MAGIC.match(cell):
        if magic[1] in _MAGICS_OVER_SHELL:
            return "", dict(enumerate(lines, 1))
        if magic[1] not in _MAGICS_OVER_PYTHON and not magic[2].rstrip().endswith(".py"):
            return "", {}
    commands: dict[int, str] = {}
    # The parser picks the lines: one that begins with % or ! may as well go on with an expression or a string.
    while (number := _first_bad_line("\n".join(lines))) and number <= len(lines):
        while number > 1 and lines[number - 2].endswith("\\"):
            number -= 1
        line = lines[number - 1]
        if statement := _timed_statement(line):
            lines[number - 1] = statement
        elif _COMMAND.match(line):
            commands[number] = line
            lines[number - 1] = line[: len(line) - len(line.lstrip())] + "pass"
            while commands[number].endswith("\\") and number < len(lines):
                number += 1
                commands[number], lines[number - 1] = lines[number - 1], ""
        else:
            break
    return "\n".join(lines), commands


def _timed_statement(line: str) -> str | None:
    """`%time work()` as Python, with the statement in its own columns."""
    if match := _TIMED_STATEMENT.fullmatch(line):
        statement = "pass;".ljust(len(match[2])) + match[3]
        return None if _first_bad_line(statement) else match[1] + statement
    return None


def _first_bad_line(source: str) -> int | None:
    try:
        parse(source)
    except SyntaxError as error:
        return error.lineno
    return None
