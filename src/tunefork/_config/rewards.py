"""How rewards, metrics and users' functions are named in settings."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer

from tunefork._config.types import as_list, plain_if_single

# Each name, and how it is written. `_generation/rewards/` has the code.
BUILT_IN_REWARDS = {name: name for name in ("number", "exact", "math", "tool_call", "f1", "rouge_l", "chrf", "json")}
BUILT_IN_REWARDS |= {"pattern": "pattern:REGEX"}
# `judge` alone is not taken, since it may be the folder of a reward model.
BUILT_IN_USAGE = ", ".join([*BUILT_IN_REWARDS.values(), "judge:RUBRIC.md"])
FUNCTION_IN_FILE = re.compile(r"(?P<file>.+\.py):(?P<function>[^/\\]+)")
# Begins the name of a function that only the process which was given it can call.
IN_THIS_PROCESS = "python:"


def rubric_file(name: str) -> Path | None:
    """The file of `judge:RUBRIC.md`."""
    kind, _, file = name.partition(":")
    return Path(file) if kind == "judge" and file else None


def _absolute_reward(given: object) -> object:
    if not isinstance(given, str | os.PathLike):
        return given
    name = os.fspath(given)
    if rubric := rubric_file(name):
        return f"judge:{rubric.expanduser().absolute()}"
    if not name or name.partition(":")[0] in BUILT_IN_REWARDS or name.startswith(IN_THIS_PROCESS):
        return name
    if match := FUNCTION_IN_FILE.fullmatch(name):
        return f"{Path(match['file']).expanduser().absolute()}:{match['function']}"
    path = Path(name).expanduser().absolute()
    return str(path) if path.exists() else name


RewardNames = Annotated[
    list[Annotated[str, Field(min_length=1), BeforeValidator(_absolute_reward)]],
    Field(min_length=1),
    BeforeValidator(as_list),
    PlainSerializer(plain_if_single),
]


def function_or(*words: str) -> BeforeValidator:
    """For a setting that is one of the `words`, or names a function of the user's."""

    def read(given: object) -> object:
        name = str(given)
        if name in words or name.startswith(IN_THIS_PROCESS):
            return name
        if not FUNCTION_IN_FILE.fullmatch(name):
            raise ValueError(f"expected {', '.join([*words, 'FILE.py:FUNCTION'])} or, in Python, a function")
        return _absolute_reward(name)

    return BeforeValidator(read)


FunctionNames = Annotated[list[Annotated[str, function_or()]], BeforeValidator(as_list)]


NO_TOOLS = "none"


def is_schema_file(name: str) -> bool:
    return name.lower().endswith(".json")


def _tool_name(given: object) -> object:
    name = str(given) or NO_TOOLS
    if name == NO_TOOLS:
        return name
    if name.endswith(".py") or is_schema_file(name):
        return str(Path(name).expanduser().absolute())
    if not (name.startswith(IN_THIS_PROCESS) or FUNCTION_IN_FILE.fullmatch(name)):
        raise ValueError("expected FILE.py, FILE.py:NAME, FILE.json, none or, in Python, functions or a class")
    return _absolute_reward(given)


def code_file(name: str) -> Path | None:
    """The Python file behind a reward, tool, loss, optimizer or callback, if its name has one."""
    if name.partition(":")[0] in BUILT_IN_REWARDS or rubric_file(name):
        return None
    if match := FUNCTION_IN_FILE.fullmatch(name):
        return Path(match["file"])
    return Path(name) if name.endswith(".py") else None


ToolNames = Annotated[
    list[Annotated[str, BeforeValidator(_tool_name)]],
    Field(min_length=1),
    BeforeValidator(as_list),
    PlainSerializer(plain_if_single),
]
