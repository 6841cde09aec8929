"""Which files to read, and the Python in them."""

import ast
import io
import os
import re
import tokenize
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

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
