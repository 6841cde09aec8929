"""Auditing files and folders."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import decode_source
from pathlib import Path
from tokenize import TokenError
from typing import Any

from tunefork._commands.audit.finder import find_uses
from tunefork._commands.audit.names import Scope
from tunefork._commands.audit.notebooks import code_cells, split_cell
from tunefork._commands.audit.rules import Binding, Rules
from tunefork._commands.audit.sources import MARK, NOTEBOOK_SUFFIX, marked_lines, parse, python_files
from tunefork._core.errors import RefusedError, first_line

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
