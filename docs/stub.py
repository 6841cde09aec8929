"""Prints src/tunefork/__init__.pyi, which shows editors and type checkers every keyword. `make docs` writes it."""

import inspect
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tunefork
from tunefork._objectives.methods import METHODS

_OPENING = """\
# Written by `make docs` from the settings in the code. Edit those, not this file.
# ruff: noqa: E501, I001

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, overload

import torch

from tunefork._sweep.points import Grid
"""
_PROTOCOLS = '''
class SavesItself(Protocol):
    """As transformers' tokenizers and peft's configs do."""

    @property
    def save_pretrained(self) -> Any: ...

class HasRows(Protocol):
    """As a `datasets.Dataset` and an Arrow table do."""

    def __len__(self) -> int: ...
'''
_OWN_TYPES = {
    "config": "str | os.PathLike[str] | None",
    "run": "str | os.PathLike[str]",
    "model": "str | os.PathLike[str] | torch.nn.Module",
    "method": "str",
    "grid": "Grid",
    "prompt": "str | Sequence[dict[str, Any]]",
}


def _parameters(function: Callable[..., Any], **replaced: str) -> Iterator[str]:
    has_star = False
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not has_star:
            has_star = True
            yield "*"
        if each.kind is each.VAR_KEYWORD:
            yield from ["**settings: Any"] * vars(function)["is_open"]
            continue
        kind = each.annotation if isinstance(each.annotation, str) else _OWN_TYPES[each.name]
        kind += " | None" * (each.default is None and not kind.endswith("| None"))
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{each.name}: {replaced.get(each.name, kind + default)}"


def _definition(name: str, returns: str, **replaced: str) -> str:
    function = getattr(tunefork, name)
    summary = " ".join(inspect.cleandoc(function.__doc__).partition("\n\n")[0].split())
    return f'def {name}({", ".join(_parameters(function, **replaced))}) -> {returns}:\n    """{summary}"""'


def stub() -> str:
    imports, definitions = [], []
    for name in tunefork.__all__:
        found = getattr(tunefork, name)
        if name in METHODS:
            definitions.append("@overload\n" + _definition(name, "Run", dry_run="Literal[False] = False"))
            # The same keywords again would double the file, for a call that trains nothing.
            definitions.append(
                f"@overload\ndef {name}(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ..."
            )
        elif "is_open" in getattr(found, "__dict__", {}):
            returns = inspect.signature(found).return_annotation
            definitions.append(
                _definition(name, inspect.formatannotation(returns).rpartition("run_object.")[2].replace("typing.", ""))
            )
        else:
            module = "tunefork" if inspect.ismodule(found) else found.__module__
            imports.append(f"from {module} import {name} as {name}\n")
    text = (
        _OPENING + "".join(imports) + f"\n__all__ = {tunefork.__all__}\n" + _PROTOCOLS + "\n" + "\n".join(definitions)
    )
    command = [sys.executable, "-m", "ruff", "format", "--line-length=120", "--stdin-filename=stub.pyi"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    print(stub(), end="")
