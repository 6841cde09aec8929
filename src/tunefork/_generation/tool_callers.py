"""The two places in which a user's tools can run: worker processes, or the process that trains."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from tunefork._core.background import in_background
from tunefork._core.user_files import as_text
from tunefork._generation.timed_calls import Result, call_all
from tunefork._generation.workers.channel import ProcessEndedError
from tunefork._generation.workers.pool import Worker, WorkerPool

# A tool's `name` and its `arguments`.
Call = Mapping[str, Any]


class Tool(NamedTuple):
    """A function or a class, and where a worker finds it."""

    code: Any
    file: str
    name: str


class InWorkers:
    """An instance stays in the worker that made it. Any other call takes the first worker that is free."""

    def __init__(
        self, functions: Mapping[str, Tool], environment: Tool | None, seconds: float, most: int | None
    ) -> None:
        self._functions, self._environment, self._seconds = functions, environment, seconds
        self._pool = WorkerPool([each.file for each in (*functions.values(), environment) if each], most)
        self._abandoned = 0

    def start(self) -> None:
        self._pool.start()

    def begin(self, rows: Sequence[Mapping[str, Any]]) -> list[Result]:
        """Each value is a new instance, and what its `reset` said of the row."""

        def begin(worker: Worker, row: Mapping[str, Any]) -> tuple[Any, str]:
            assert self._environment
            call = partial(self._pool.started(worker).call, seconds=self._seconds)
            instance = call("instance", self._environment.file, self._environment.name)
            return instance, call("text", instance, "reset", row, "")

        pairs = zip(self._pool.for_episodes(len(rows)), rows, strict=True)
        return [each.result() for each in [in_background(partial(_result_of, begin, *pair)) for pair in pairs]]

    def __call__(self, instance: Any, calls: Sequence[Call]) -> list[Result]:
        """One episode's. Any thread may call it."""
        abandoned = self._abandoned

        def answer(call: Call) -> str:
            place = self._functions[call["name"]][1:] if call["name"] in self._functions else (instance, call["name"])
            with self._pool.borrowed() if instance is None else nullcontext(self._pool.owner_of(instance)) as worker:
                if not worker or abandoned != self._abandoned:
                    raise ProcessEndedError
                return worker.call("text", *place, call["arguments"], seconds=self._seconds)

        return [_result_of(answer, call) for call in calls]

    def abandon_calls(self) -> None:
        self._abandoned += 1
        self._pool.end_calls()


def _result_of(work: Callable[..., Any], *arguments: Any) -> Result:
    try:
        return Result(work(*arguments))
    except Exception as error:  # noqa: BLE001 (a tool may raise anything, and the model is told)
        return Result(error=error)


class InThisProcess:
    """A turn's calls are made in the calling thread, and all have ended before any episode goes on."""

    def __init__(self, functions: Mapping[str, Tool], environment: Tool | None, seconds: float) -> None:
        self._functions, self._environment, self._seconds = functions, environment, seconds

    def begin(self, rows: Sequence[Mapping[str, Any]]) -> list[Result]:
        """Each value is a new instance, and what its `reset` said of the row."""
        assert self._environment
        made = call_all([self._environment.code] * len(rows), self._seconds)
        if any(error for _, error in made):
            return made
        resets = [partial(instance.reset, **row) for (instance, _), row in zip(made, rows, strict=True)]
        said = [_as_text(each, "") for each in call_all(resets, self._seconds)]
        return [Result((instance, text), error) for (instance, _), (text, error) in zip(made, said, strict=True)]

    def __call__(self, turns: Sequence[tuple[Any, Sequence[Call]]]) -> list[list[Result]]:
        """The first calls of all episodes, and then their second ones, so that `async` tools overlap."""
        results: list[list[Result]] = [[] for _ in turns]
        for position in range(max((len(calls) for _, calls in turns), default=0)):
            due = [
                (own, self._bound(instance, calls[position]))
                for own, (instance, calls) in zip(results, turns, strict=True)
                if position < len(calls)
            ]
            for (own, _), result in zip(due, call_all([function for _, function in due], self._seconds), strict=True):
                own.append(_as_text(result))
        return results

    def _bound(self, instance: Any, call: Call) -> Callable[[], Any]:
        tool = self._functions.get(call["name"])
        return partial(tool.code if tool else getattr(instance, call["name"]), **deepcopy(call["arguments"]))

    # There are no workers to start or to end.
    def start(self) -> None: ...
    def abandon_calls(self) -> None: ...


def _as_text(result: Result, *if_none: str) -> Result:
    return result if result.error else _result_of(as_text, result.value, *if_none)
