"""A user's functions as tools: their schemas, and running the calls that a model has written."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tunefork._config.functions import given_function
from tunefork._config.rewards import is_schema_file
from tunefork._config.settings import ToolSettings
from tunefork._core.background import already, in_background
from tunefork._core.errors import PreparationError, RefusedError, first_line
from tunefork._core.sequences import Question
from tunefork._core.terminal import warn
from tunefork._core.user_files import Importer, describe_error, function_in, source_of
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import read_tools
from tunefork._data.templates.arguments import allowed_types, fits
from tunefork._generation.timed_calls import Result
from tunefork._generation.tool_callers import Call, InThisProcess, InWorkers, Tool
from tunefork._generation.workers.pool import OverdueError, file_of, why_in_this_process
from tunefork._generation.workers.shared_state import changed_global

_NO_TOOLS = ("reset", "get_reward")
# So many failures in a row show that the tools are broken. Tools that have worked before get more time to recover.
_FAILURES_AT_START, _FAILURES_LATER = 5, 50


class Outcome(NamedTuple):
    text: str
    has_failed: bool = False


def failure(problem: str) -> Outcome:
    return Outcome(f"Error: {problem}", has_failed=True)


def open_toolbox(settings: ToolSettings, importer: Importer | None = None) -> "Toolbox | None":
    """None unless --tools names functions."""
    module_of = partial(importer or Importer(), option="tools")
    found = [each for name in settings.tool_functions for each in _named(name, module_of)]
    reasons = (_why_in_this_process(name, settings.workers, module_of) for name in settings.tool_functions)
    return Toolbox(found, settings, next(filter(None, reasons), None)) if settings.tool_functions else None


def _why_in_this_process(name: str, workers: int | None, module_of: Callable[[str], ModuleType]) -> str | None:
    if (reason := why_in_this_process(name, workers)) or workers:
        return reason
    variable = changed_global(module_of(file_of(name)))
    return variable and f"their file changes its global variable {variable}, and --workers is not given"


def read_schemas(settings: ToolSettings) -> list[dict[str, Any]]:
    """From the JSON files that --tools names. Each holds one schema, a list of them, or a request's `tools`."""
    schemas = []
    for name in filter(is_schema_file, settings.tools or ()):
        try:
            content = json.loads(Path(name).read_bytes())
            listed = content.get("tools", [content]) if isinstance(content, dict) else content
            own = read_tools(listed, "the file")
        except (OSError, ValueError, BadRecordError) as error:
            raise RefusedError(f"Cannot read the schemas in {name}: {first_line(error)}") from None
        if not own or not all(isinstance(each.get("function"), dict) and "name" in each["function"] for each in own):
            raise RefusedError(f'{name} must list tools, each with a "name", a "description" and "parameters".')
        schemas += own
    return schemas


def _named(name: str, module_of: Callable[[str], ModuleType]) -> Iterator[Tool]:
    file, own = file_of(name), name.rpartition(":")[2]
    if (given := given_function(name, "tools")) is not None:
        yield Tool(given, file, own)
    elif not name.endswith(".py"):
        yield Tool(function_in(module_of(file), own), file, own)
    else:
        module = module_of(name)
        has_class = any(inspect.isclass(each) and hasattr(each, "reset") for each in vars(module).values())
        for key, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == module.__name__ and not key.startswith("_")
            if key in vars(module).get("__all__", [key] * is_own) and _could_be_tool(value, has_class):
                yield Tool(value, file, key)


def _could_be_tool(value: Any, has_class: bool) -> bool:
    """A function of the completions, or of the instances of the file's class, is a reward."""
    if inspect.isclass(value):
        return hasattr(value, "reset")
    of_rewards = {"completions", "completion_ids", *["environments"] * has_class}
    return inspect.isfunction(inspect.unwrap(value)) and not of_rewards & inspect.signature(value).parameters.keys()


class Toolbox:
    def __init__(self, tools: Sequence[Tool], settings: ToolSettings, why_in_this_process: str | None) -> None:
        self.max_turns, self.why_in_this_process = settings.max_turns, why_in_this_process
        classes = [each for each in tools if inspect.isclass(each.code)]
        if len(classes) > 1 or not all(hasattr(each.code, "reset") for each in classes):
            raise RefusedError("--tools takes at most one class, which needs a `reset`. Name it, as in FILE.py:NAME.")
        self._class: Any = classes[0].code if classes else None
        if hasattr(self._class, "get_reward"):
            warn("`get_reward` is no tool, and no reward by itself. Call it from a --reward that takes `environments`.")
        methods = inspect.getmembers(self._class, inspect.isroutine) if classes else []
        methods = [(name, each) for name, each in methods if not name.startswith("_") and name not in _NO_TOOLS]
        plain = [(getattr(each.code, "__name__", repr(each.code)), each) for each in tools if each not in classes]
        functions = [(name, each.code) for name, each in plain]
        self._code, self._names = dict(functions + methods), [name for name, _ in functions + methods]
        if not self._names:
            raise RefusedError(f"--tools {', '.join(settings.tools or ())} has no public function.")
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise RefusedError(f"--tools has two tools named {twice[0]}.")
        self.schemas = [_schema(*each) for each in functions + methods]
        self._has_ever_worked = self._has_just_worked = False
        self._failures, self._last_failure = 0, ""
        own = dict(plain), classes[0] if classes else None, settings.tool_timeout
        self.caller = InThisProcess(*own) if self.why_in_this_process else InWorkers(*own, settings.workers)

    def begin(self, questions: Sequence[Question]) -> tuple[list[Any], list[str]]:
        """A new instance of the class for each episode, and what its `reset` adds to the prompt."""
        if self._class is None:
            return [None] * len(questions), [""] * len(questions)
        results = self.caller.begin([_row_for(self._class.reset, each) for each in questions])
        for (_, error), question in zip(results, questions, strict=True):
            if error is not None:
                problem = describe_error(error, source_of(self._class.reset)[0])
                raise PreparationError(
                    f"{self._class.__name__} could not begin {question.place}: {problem}."
                ) from error
        return [value[0] for value, _ in results], [value[1] for value, _ in results]

    def submit(self, turns: Sequence[tuple[Any, Sequence[Call]]]) -> list[Future[list[Outcome]]]:
        """For each episode's instance and calls. An episode's call starts only when its call before has ended."""
        known = [(instance, [each for each in calls if each["name"] in self._names]) for instance, calls in turns]
        if isinstance(caller := self.caller, InThisProcess):
            return [already(self._outcomes(calls, own)) for (_, calls), own in zip(turns, caller(known), strict=True)]

        def answer(calls: Sequence[Call], instance: Any, own: Sequence[Call]) -> list[Outcome]:
            return self._outcomes(calls, caller(instance, own))

        return [in_background(partial(answer, calls, *own)) for (_, calls), own in zip(turns, known, strict=True)]

    def _outcomes(self, calls: Sequence[Call], results: Sequence[Result]) -> list[Outcome]:
        """`results` are for the calls of tools that exist."""
        remaining = iter(results)
        return [
            self._outcome(call, *next(remaining))
            if call["name"] in self._names
            else failure(f"there is no tool {call['name']!r:.80}. The tools are {', '.join(self._names)}.")
            for call in calls
        ]

    def _outcome(self, call: Call, text: str, error: BaseException | None) -> Outcome:
        if error is None:
            self._has_just_worked = True
            return Outcome(text)
        if self._follows_schema(call):
            self._failures += 1
            problem = describe_error(error, source_of(self._code[call["name"]])[0])
            self._last_failure = f"{call['name']} with {call['arguments']!r:.200}: {problem}"
        kind = TimeoutError if isinstance(error, OverdueError) else type(error)
        return failure(f"{kind.__name__}: {first_line(error)}")

    def _follows_schema(self, call: Call) -> bool:
        """A call that does not is the model's mistake, and says nothing of the tool."""
        name, arguments = call["name"], call["arguments"]
        parameters = self.schemas[self._names.index(name)]["function"]["parameters"]
        has_names = set(parameters.get("required", ())) <= arguments.keys() <= parameters["properties"].keys()
        return has_names and all(
            fits(value, allowed_types(self.schemas, name, key)) for key, value in arguments.items()
        )

    def raise_if_broken(self) -> None:
        """Call it after each rollout."""
        if self._has_just_worked:
            self._has_ever_worked, self._has_just_worked, self._failures = True, False, 0
        if self._failures >= (_FAILURES_LATER if self._has_ever_worked else _FAILURES_AT_START):
            raise PreparationError(
                f"Every one of the last {self._failures} valid tool calls failed. The last was {self._last_failure}. "
                "Fix the tool. If the model's arguments are at fault, have the tool return its complaint as text."
            )


def _row_for(reset: Callable[..., Any], question: Question) -> dict[str, Any]:
    row = deepcopy({"prompt": question.prompt, **question.columns})
    taken = inspect.signature(reset).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return {name: value for name, value in row.items() if takes_all or name in taken}


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as utils  # Slow to import.

    try:
        schema = utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException, NameError, AttributeError) as error:
        raise RefusedError(
            f"The tool {name} cannot be described: {first_line(error).rstrip('.')}. Give it type hints, and a "
            "docstring with an `Args:` line for each argument. If it is no tool, begin its name with _."
        ) from None
    return schema | {"function": schema["function"] | {"name": name}}
