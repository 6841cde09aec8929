"""A user's functions as tools: their schemas, and running the calls that a model has written."""

import asyncio
import inspect
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from copy import deepcopy
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any, NamedTuple

from tunefork._config.functions import Importer, describe_error, function_in, given_function, source_of
from tunefork._config.rewards import is_schema_file
from tunefork._config.settings import ToolSettings
from tunefork._core.errors import PreparationError, RefusedError, first_line
from tunefork._core.sequences import Question
from tunefork._core.terminal import warn
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import read_tools

_CALLS_AT_ONCE = 64
_NO_TOOLS = ("reset", "get_reward")
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loop_lock = threading.Lock()


class Outcome(NamedTuple):
    text: str
    has_failed: bool = False


class _Worker:
    """A thread that lasts as long as this object. Python cannot end one, so a slow call is left in it."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, args=(self._jobs,), daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    @staticmethod
    def _serve(jobs: "SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
        for call, outcome in iter(jobs.get, None):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except BaseException as error:  # noqa: BLE001 (the caller raises it)
                    outcome.set_exception(error)

    def __call__(self, function: Callable[[], Any], seconds: float) -> Any:
        def call() -> Any:
            if not inspect.iscoroutine(result := function()):
                return result
            return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, 2 * seconds), _event_loop()).result()

        outcome: Future[Any] = Future()
        self._jobs.put((call, outcome))
        if not wait([outcome], seconds).done:
            outcome.cancel()
            raise TimeoutError(f"there was no answer within {seconds:g} s")
        return outcome.result()


class Environment(NamedTuple):
    """All of an instance's calls run in one thread, as a SQLite connection or a browser needs."""

    instance: Any
    worker: _Worker


def failure(problem: str) -> Outcome:
    return Outcome(f"Error: {problem}", has_failed=True)


def open_toolbox(settings: ToolSettings, importer: Importer | None = None) -> "Toolbox | None":
    """None unless --tools names functions."""
    module_of = partial(importer or Importer(), option="tools")
    found = [each for name in settings.tool_functions for each in _named(name, module_of)]
    return Toolbox(found, settings) if settings.tool_functions else None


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


def _named(name: str, module_of: Callable[[str], ModuleType]) -> Iterator[Any]:
    if (given := given_function(name, "tools")) is not None:
        yield given
    elif not name.endswith(".py"):
        file, _, own = name.rpartition(":")
        yield function_in(module_of(file), own)
    else:
        module = module_of(name)
        for key, value in vars(module).items():
            is_own = getattr(value, "__module__", None) == module.__name__ and not key.startswith("_")
            if key in vars(module).get("__all__", [key] * is_own) and _could_be_tool(value):
                yield value


def _could_be_tool(value: Any) -> bool:
    """A function of `completions` is a reward."""
    if inspect.isclass(value):
        return hasattr(value, "reset")
    return inspect.isfunction(inspect.unwrap(value)) and "completions" not in inspect.signature(value).parameters


class Toolbox:
    def __init__(self, tools: Sequence[Any], settings: ToolSettings) -> None:
        self.max_turns, self._timeout = settings.max_turns, settings.tool_timeout
        classes = [each for each in tools if inspect.isclass(each)]
        if len(classes) > 1 or not all(hasattr(each, "reset") for each in classes):
            raise RefusedError("--tools takes at most one class, which needs a `reset`. Name it, as in FILE.py:NAME.")
        self._class: Any = classes[0] if classes else None
        if hasattr(self._class, "get_reward"):
            warn("`get_reward` is no tool, and no reward by itself. Call it from a --reward that takes `environments`.")
        methods = inspect.getmembers(self._class, inspect.isroutine) if classes else []
        methods = [(name, each) for name, each in methods if not name.startswith("_") and name not in _NO_TOOLS]
        functions = [(getattr(each, "__name__", repr(each)), each) for each in tools if each not in classes]
        self._functions, self._names = dict(functions), [name for name, _ in functions + methods]
        if not self._names:
            raise RefusedError(f"--tools {', '.join(settings.tools or ())} has no public function.")
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise RefusedError(f"--tools has two tools named {twice[0]}.")
        self.schemas = [_schema(*each) for each in functions + methods]

    def begin(self, questions: Sequence[Question]) -> tuple[list[Any], list[str]]:
        """A new instance of the class for each episode, and what its `reset` adds to the prompt."""
        if self._class is None:
            return [None] * len(questions), [""] * len(questions)
        pairs = _concurrently([partial(self._reset, question) for question in questions])
        return [environment for environment, _ in pairs], [text for _, text in pairs]

    def _reset(self, question: Question) -> tuple[Any, str]:
        try:
            worker = _Worker()
            instance = worker(self._class, self._timeout)
            row = deepcopy({"prompt": question.prompt, **question.columns})
            taken = inspect.signature(instance.reset).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
                row = {name: value for name, value in row.items() if name in taken}
            said = worker(partial(instance.reset, **row), self._timeout)
        except (Exception, SystemExit) as error:
            problem = describe_error(error, source_of(self._class.reset)[0])
            raise PreparationError(f"{self._class.__name__} could not begin {question.place}: {problem}.") from error
        return Environment(instance, worker), "" if said is None else _as_text(said)

    def run(self, turns: Sequence[tuple[Any, Sequence[Mapping[str, Any]]]]) -> list[list[Outcome]]:
        """For each episode's environment and calls. Calls run at once, but those of one environment in their order."""
        jobs = [
            (number, partial(self._in_order, environment, part))
            for number, (environment, calls) in enumerate(turns)
            for part in ([[call] for call in calls] if environment is None else [calls])
        ]
        outcomes: list[list[Outcome]] = [[] for _ in turns]
        for (number, _), own in zip(jobs, _concurrently([job for _, job in jobs]), strict=True):
            outcomes[number] += own
        return outcomes

    def _in_order(self, environment: Any, calls: Sequence[Mapping[str, Any]]) -> list[Outcome]:
        return [self._outcome(environment, call["name"], call["arguments"]) for call in calls]

    def _outcome(self, environment: Any, name: str, arguments: Mapping[str, Any]) -> Outcome:
        if name not in self._names:
            return failure(f"there is no tool {name!r:.80}. The tools are {', '.join(self._names)}.")
        function = self._functions.get(name) or getattr(environment.instance, name)
        worker = environment.worker if environment else _Worker()
        try:
            return Outcome(_as_text(worker(partial(function, **deepcopy(dict(arguments))), self._timeout)))
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the model is told)
            return failure(f"{type(error).__name__}: {first_line(error)}")


def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all of a process's calls, since a lock or a client belongs to the first loop that uses it."""
    with _loop_lock:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=_loops[os.getpid()].run_forever, daemon=True).start()
    return _loops[os.getpid()]


def _concurrently(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    pool = ThreadPoolExecutor(_CALLS_AT_ONCE)
    try:
        return list(pool.map(lambda job: job(), jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _as_text(result: Any) -> str:
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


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
