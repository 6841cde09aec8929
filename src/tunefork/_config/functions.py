"""From a user's function to a name that settings can hold, and back."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import count, takewhile
from numbers import Number
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from zlib import crc32

from tunefork._config.rewards import IN_THIS_PROCESS
from tunefork._core.errors import RefusedError, did_you_mean, first_line

_MAIN_GUARD = re.compile(rb"""^if\b.*__name__\s*==\s*["']__main__["']""", re.MULTILINE)
_MODULE_PREFIX = "tunefork_reward_"

# The functions that this process was given, by the names that they got.
_given: dict[str, Callable[..., Any]] = {}
_is_importing = ContextVar("is_importing", default=False)


def name_functions(value: Any) -> Any:
    """An argument such as `reward=`, with a name in the place of each callable."""
    if _is_importing.get():
        raise RefusedError('it starts a run when it is imported. Put that under `if __name__ == "__main__":`')
    if isinstance(value, list | tuple):
        return [name_functions(each) for each in value]
    if not callable(value):
        return value
    if getattr(value, "__module__", None) == "tunefork.rewards":
        return value.__name__  # By its name, it finds the answer in any column.
    name = _importable_name(value) or _unused_name(value)
    _given[name] = value
    return name


def forget_functions_in_files() -> None:
    """A function stands in for its file only in the call that gave it. Later calls must see a mended file."""
    for name in [name for name in _given if not name.startswith(IN_THIS_PROCESS)]:
        del _given[name]


def open_function(name: str, option: str) -> Callable[..., Any]:
    """For a name that the setting `option` holds."""
    if (function := given_function(name, option)) is not None:
        return function
    file, _, own_name = name.rpartition(":")
    return function_in(import_file(file, option), own_name)


def describe_failure(what: str, name: str, error: BaseException) -> str:
    file, _, own_name = name.rpartition(":")
    source = source_of(_given[name])[0] if name in _given else file
    return f"The {what} {own_name} failed: {describe_error(error, source)}."


def given_function(name: str, option: str = "reward") -> Callable[..., Any] | None:
    if name.startswith(IN_THIS_PROCESS) and name not in _given:
        raise RefusedError(
            f"The {option} {name} was a function in another Python process, and this one cannot import it: it is a "
            "lambda, a closure or an object, or it is in a notebook or in a script without a main guard. "
            f"Define it at the top level of a file, and give that function, or --{option} FILE.py:FUNCTION."
        )
    return _given.get(name)


def import_file(file: str, option: str = "reward") -> ModuleType:
    """Run the file anew, so that a mended one is seen. It can import the modules beside it, and its package."""
    path, script = Path(file), sys.modules["__main__"]
    if not path.is_file():
        raise RefusedError(f"The {option}'s file {path} does not exist. Give its place in --{option} FILE.py:FUNCTION.")
    if Path(getattr(script, "__file__", "")).resolve() == path.resolve():
        return script
    module = ModuleType(_MODULE_PREFIX + path.stem)
    module.__file__ = file
    sys.modules[module.__name__] = module
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    module.__package__ = ".".join(folder.name for folder in reversed(packages))
    for folder in map(str, (path.parents[len(packages)], path.parent)):
        if folder not in sys.path:
            sys.path.append(folder)
    token = _is_importing.set(True)
    try:
        exec(compile(path.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code may raise anything)
        raise RefusedError(f"Cannot import the {option}'s file {path}: {describe_error(error, file)}.") from None
    finally:
        _is_importing.reset(token)
    return module


def has_imported_foreign_code() -> bool:
    """A user's file, or a model's own code under --trust-remote-code."""
    return any(name.startswith((_MODULE_PREFIX, "transformers_modules")) for name in list(sys.modules))


class Importer:
    """Imports each of a job's files once, so that its tools and its rewards share their state."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def __call__(self, file: str, option: str = "reward") -> ModuleType:
        if file not in self._modules:
            self._modules[file] = import_file(file, option)
        return self._modules[file]


def function_in(module: ModuleType, name: str) -> Callable[..., Any]:
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise RefusedError(f"{module.__file__} has no function {name}.{did_you_mean(name, functions)}")
    return functions[name]


def source_of(function: Any) -> tuple[str | None, int | None]:
    """The file and the line that define a callable, where it has them."""
    code = _code_of(function)
    return (code.co_filename, code.co_firstlineno) if code else (None, None)


def _code_of(function: Any) -> CodeType | None:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)


def describe_error(error: BaseException, file: str | None) -> str:
    """With the last line of the user's `file` that it came through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {first_line(error)}" + (f" ({file}, line {lines[-1]})" if lines else "")


def _importable_name(function: Any) -> str | None:
    module, name = inspect.getmodule(function), getattr(function, "__name__", "")
    path = Path(getattr(module, "__file__", None) or "")
    if module is None or getattr(module, name, None) is not function or path.suffix != ".py" or not path.is_file():
        return None
    # Importing such a script would run all of it again.
    if module.__name__ == "__main__" and not _MAIN_GUARD.search(path.read_bytes()):
        return None
    return f"{path.absolute()}:{name}"


def _unused_name(function: Any) -> str:
    inner = function.func if isinstance(function, partial) else function
    # With a digest of its code, so that another process's function of the same name is not taken for it.
    code = _code_of(function)
    parts = code and (code.co_code, code.co_names, [each for each in code.co_consts if isinstance(each, str | Number)])
    stem = f"{IN_THIS_PROCESS}{crc32(repr(parts).encode()):08x}:" + getattr(
        inner, "__name__", type(inner).__name__
    ).strip("<>")
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(name for name in names if _given.get(name, function) is function)
