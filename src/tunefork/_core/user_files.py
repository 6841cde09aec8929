"""Importing a user's Python file, and saying where its code is. Worker processes import this, so it stays light."""

import inspect
import json
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from tunefork._core.errors import RefusedError, did_you_mean, first_line

MODULE_PREFIX = "tunefork_reward_"

is_importing = ContextVar("is_importing", default=False)


def is_running_script(file: str) -> bool:
    return Path(getattr(sys.modules["__main__"], "__file__", "")).resolve() == Path(file).resolve()


def read_file(file: str, option: str) -> bytes:
    if not Path(file).is_file():
        raise RefusedError(f"The {option}'s file {file} does not exist. Give its place in --{option} FILE.py:FUNCTION.")
    return Path(file).read_bytes()


def import_file(file: str, option: str = "reward", source: bytes | None = None) -> ModuleType:
    """Run the file anew, so that a mended one is seen. It can import the modules beside it, and its package."""
    path, source = Path(file), read_file(file, option) if source is None else source
    if is_running_script(file):
        return sys.modules["__main__"]
    module = ModuleType(MODULE_PREFIX + path.stem)
    module.__file__ = file
    sys.modules[module.__name__] = module
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    module.__package__ = ".".join(folder.name for folder in reversed(packages))
    for folder in map(str, (path.parents[len(packages)], path.parent)):
        if folder not in sys.path:
            sys.path.append(folder)
    token = is_importing.set(True)
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code may raise anything)
        raise RefusedError(f"Cannot import the {option}'s file {path}: {describe_error(error, file)}.") from None
    finally:
        is_importing.reset(token)
    return module


def has_imported_foreign_code() -> bool:
    """A user's file, or a model's own code under --trust-remote-code."""
    return any(name.startswith((MODULE_PREFIX, "transformers_modules")) for name in list(sys.modules))


class Importer:
    """Imports each file once, so that its functions share their state."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def __call__(self, file: str, option: str = "reward", source: bytes | None = None) -> ModuleType:
        if file not in self._modules:
            self._modules[file] = import_file(file, option, source)
        return self._modules[file]


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise RefusedError(f"{module.__file__} has no function {name}.{did_you_mean(name, functions)}")
    return functions[name]


class Outline(NamedTuple):
    """What another process may know of a function."""

    # Without annotations, and with None for any default.
    parameters: list[inspect.Parameter]
    file: str | None
    line: int | None


def outline(function: Callable[..., Any]) -> Outline:
    parameters = [
        inspect.Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else None)
        for each in inspect.signature(function).parameters.values()
    ]
    return Outline(parameters, *source_of(function))


def as_text(result: Any, if_none: str = "null") -> str:
    """What a tool has returned, for the model."""
    result = if_none if result is None else result
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def source_of(function: Any) -> tuple[str | None, int | None]:
    """The file and the line that define a callable, where it has them."""
    code = code_of(function)
    return (code.co_filename, code.co_firstlineno) if code else (None, None)


def code_of(function: Any) -> CodeType | None:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)


def lines_of(error: BaseException) -> list[tuple[str, int | None]]:
    """The files and lines that it came through, with those in a worker process."""
    own = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    return own + getattr(error, "remote_lines", [])


def describe_error(error: BaseException, file: str | None) -> str:
    """With the last line of the user's `file` that it came through."""
    lines = [line for name, line in lines_of(error) if name == file]
    return f"{type(error).__name__}: {first_line(error)}" + (f" ({file}, line {lines[-1]})" if lines else "")
