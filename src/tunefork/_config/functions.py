"""From a user's function to a name that settings can hold, and back."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from itertools import count
from numbers import Number
from pathlib import Path
from typing import Any
from zlib import crc32

from tunefork._config.rewards import IN_THIS_PROCESS
from tunefork._core.errors import RefusedError
from tunefork._core.user_files import code_of, describe_error, function_in, import_file, is_importing, source_of

_MAIN_GUARD = re.compile(rb"""^if\b.*__name__\s*==\s*["']__main__["']""", re.MULTILINE)

# The functions that this process was given, by the names that they got.
_given: dict[str, Callable[..., Any]] = {}


def name_functions(value: Any) -> Any:
    """An argument such as `reward=`, with a name in the place of each callable."""
    if is_importing.get():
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


def is_given(name: str) -> bool:
    return name in _given or name.startswith(IN_THIS_PROCESS)


def given_function(name: str, option: str = "reward") -> Callable[..., Any] | None:
    if name.startswith(IN_THIS_PROCESS) and name not in _given:
        raise RefusedError(
            f"The {option} {name} was a function in another Python process, and this one cannot import it: it is a "
            "lambda, a closure or an object, or it is in a notebook or in a script without a main guard. "
            f"Define it at the top level of a file, and give that function, or --{option} FILE.py:FUNCTION."
        )
    return _given.get(name)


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
    code = code_of(function)
    parts = code and (code.co_code, code.co_names, [each for each in code.co_consts if isinstance(each, str | Number)])
    stem = f"{IN_THIS_PROCESS}{crc32(repr(parts).encode()):08x}:" + getattr(
        inner, "__name__", type(inner).__name__
    ).strip("<>")
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    return next(name for name in names if _given.get(name, function) is function)
