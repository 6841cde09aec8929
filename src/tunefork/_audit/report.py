"""Auditing files: finding their Python source, in modules and in notebook cells, and gathering the findings."""

import ast
import io
import json
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import decode_source
from pathlib import Path
from textwrap import dedent
from tokenize import TokenError
from typing import Any

from tunefork._audit.finder import Scope, find_uses
from tunefork._audit.rules import Binding, Rules
from tunefork._core.errors import RefusedError, first_line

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


NOTEBOOK_SUFFIX = ".ipynb"
_SUFFIXES = (".py", NOTEBOOK_SUFFIX)
_BUILD_OUTPUT = re.compile(r"build|dist|node_modules|site-packages|__pycache__|.*\.egg-info")
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
MARK = re.compile(r"#\s*audit:\s*ok\b")


def python_files(path: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    if not path.is_dir():
        if path.suffix in _SUFFIXES:
            yield path
        return
    for folder, subfolders, names in os.walk(path, onerror=on_error):
        subfolders[:] = sorted(name for name in subfolders if not _is_skipped(Path(folder, name)))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(_SUFFIXES))


def _is_skipped(folder: Path) -> bool:
    def holds(name: str) -> bool:
        # Unlike Path.exists, this does not raise in a closed folder, which the walk then reports.
        return os.path.lexists(folder / name)

    is_build_output = _BUILD_OUTPUT.fullmatch(folder.name) and not holds("__init__.py")
    return bool(folder.name.startswith(".") or is_build_output or any(map(holds, _SIGNS_OF_AN_ENVIRONMENT)))


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A bad escape in the user's code is not ours to announce.
        return ast.parse(source)


def marked_lines(source: str) -> set[int]:
    """The lines whose comment says that a use is meant. The same words in a string do not."""
    if not MARK.search(source):
        return set()
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return {token.start[0] for token in tokens if token.type == tokenize.COMMENT and MARK.search(token.string)}


_LONGEST_CODE = 120
_VARIABLE_BEING_SET = re.compile(r"(\w+)=\S*|(?<=env )(\w+) +\S+")


def audit_paths(paths: Sequence[Path]) -> dict[str, Any]:
    """Every vendor-bound use in the files and under the folders given. Ready for JSON."""
    if not paths:
        raise RefusedError("Name a file or a folder to audit.")
    audit = _Audit()
    files: dict[Path, Path] = {}
    for path in paths:
        for file in audit.list_files(Path(path)):
            files.setdefault(file.parent.resolve() / file.name, file)
    for file in files.values():
        audit.read(file)
    findings = sorted(audit.findings, key=lambda each: (each["file"], each["cell"], each["line"], each["column"]))
    return {"files": len(files), "findings": findings, "marked": audit.marked, "unreadable": audit.unreadable}


class _Audit:
    def __init__(self) -> None:
        self._rules = Rules()
        self.findings: list[dict[str, Any]] = []
        self.unreadable: list[dict[str, Any]] = []
        self.marked = 0

    def list_files(self, path: Path) -> list[Path]:
        try:
            path.stat()
        except OSError as error:
            raise RefusedError(f"Cannot audit {path}: {_cause(error)}.") from None
        closed: list[OSError] = []
        files = list(python_files(path, closed.append))
        if not files and not closed:
            raise RefusedError(f"There is no Python in {path}. Name .py or .ipynb files, or a folder that holds some.")
        self.unreadable += [{"file": str(error.filename), "cell": None, "cause": _cause(error)} for error in closed]
        return files

    def read(self, file: Path) -> None:
        scope = Scope()
        with self._noting_unreadable(file, None):
            if not file.is_file():
                raise ValueError("not a regular file")
            if file.suffix != NOTEBOOK_SUFFIX:
                self._read_python(file, None, decode_source(file.read_bytes()), scope)
                return
            for cell, text in code_cells(file).items():
                with self._noting_unreadable(file, cell):
                    source, commands = split_cell(text)
                    self._read_commands(file, cell, commands)
                    self._read_python(file, cell, source, scope)

    def _read_python(self, file: Path, cell: int | None, source: str, scope: Scope) -> None:
        uses = find_uses(parse(source), self._rules, scope)
        marks, lines = marked_lines(source), source.split("\n")
        for use in uses:
            if marks.intersection(use.expression_lines):
                self.marked += 1
            else:
                column = len(lines[use.line - 1].encode()[: use.offset].decode(errors="ignore")) + 1
                self._add(file, cell, use.line, column, use.code, use.binding)

    def _read_commands(self, file: Path, cell: int, commands: Mapping[int, str]) -> None:
        for line, command in commands.items():
            for match in _VARIABLE_BEING_SET.finditer(command.partition("#")[0]):
                if not (binding := self._rules.mask(match[1] or match[2])):
                    continue
                if MARK.search(command):
                    self.marked += 1
                else:
                    self._add(file, cell, line, match.start() + 1, match[0], binding)

    def _add(self, file: Path, cell: int | None, line: int, column: int, code: str, binding: Binding) -> None:
        place = {"file": str(file), "cell": cell, "line": line, "column": column}
        code = code if len(code) <= _LONGEST_CODE else code[:_LONGEST_CODE] + "..."
        self.findings.append({**place, "vendor": binding.vendor, "code": code, "portable": binding.portable})

    @contextmanager
    def _noting_unreadable(self, file: Path, cell: int | None) -> Iterator[None]:
        try:
            yield
        # The parser answers code that nests too deeply with either of the last two.
        except (OSError, SyntaxError, TokenError, ValueError, RecursionError, MemoryError) as error:
            self.unreadable.append({"file": str(file), "cell": cell, "cause": _cause(error)})


def _cause(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.msg} on line {error.lineno}" if error.lineno else error.msg
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return first_line(error)
