"""Calling tools that cannot go to a worker process, within a time limit.

They run in the calling thread, as they would if the user called them: a SQLite connection, a signal handler or a
thread-local value belongs to the thread that made it.
"""

import asyncio
import inspect
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any, NamedTuple

from tunefork._core.stopping import is_stop
from tunefork._core.terminal import warn
from tunefork._generation.event_loop import awaited

_AWAITED_AT_ONCE = 64
_RETRY_SECONDS, _SECONDS_TO_REPORT = 0.5, 5


class Result(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class _Overdue(BaseException):
    """Not an `Exception`, so that a tool's own retries do not swallow it."""


def call_all(functions: Sequence[Callable[[], Any]], seconds: float) -> list[Result]:
    """One after another. What `async` functions return is then awaited concurrently."""
    results = [_call(function, seconds) for function in functions]
    pending = {number: value for number, (value, _) in enumerate(results) if inspect.isawaitable(value)}
    if pending:
        for number, result in zip(pending, _await_all(list(pending.values()), seconds), strict=True):
            results[number] = result
    return results


def _call(function: Callable[[], Any], seconds: float) -> Result:
    try:
        with _reporting_a_hang(seconds), _alarm(seconds, lambda: True):
            return Result(function())
    except BaseException as error:  # noqa: BLE001 (a tool may raise anything, and the model is told)
        return _failed(error, seconds)


def _await_all(awaitables: Sequence[Awaitable[Any]], seconds: float) -> list[Result]:
    slots = asyncio.Semaphore(_AWAITED_AT_ONCE)
    # A tool that blocks the loop cannot be cancelled, so the alarm interrupts it.
    deadlines: dict[object, float] = {}

    async def one(awaitable: Awaitable[Any]) -> Result:
        async with slots:
            limit = asyncio.timeout(seconds)
            try:
                deadlines[asyncio.current_task()] = monotonic() + seconds + _RETRY_SECONDS
                async with limit:
                    return Result(await awaitable)
            except BaseException as error:  # noqa: BLE001 (as above)
                return _failed(_Overdue() if limit.expired() else error, seconds)
            finally:
                del deadlines[asyncio.current_task()]

    async def every() -> list[Result]:
        loop = asyncio.get_running_loop()
        with _alarm(seconds, lambda: monotonic() > deadlines.get(asyncio.current_task(loop), float("inf"))):
            return await asyncio.gather(*map(one, awaitables))

    return awaited(every(), "tools")


def _failed(error: BaseException, seconds: float) -> Result:
    if is_stop(error):
        raise error
    is_late = isinstance(error, _Overdue)
    return Result(error=TimeoutError(f"there was no answer within {seconds:g} s") if is_late else error)


@contextmanager
def _reporting_a_hang(seconds: float) -> Iterator[None]:
    message = (
        f"A tool has run past --tool-timeout {seconds:g} in code that cannot be interrupted, and the run waits for it. "
        "Give the tool a time limit of its own, or name its file, so that it runs in a worker process."
    )
    timer = threading.Timer(seconds + _SECONDS_TO_REPORT, warn, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _alarm(seconds: float, is_overdue: Callable[[], bool]) -> Iterator[None]:
    """After `seconds`, raises `_Overdue` in the block whenever it `is_overdue`. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        yield
        return

    def ring(*_: object) -> None:
        if is_armed and is_overdue():
            raise _Overdue

    is_armed, began = True, monotonic()
    earlier_handler = signal.signal(signal.SIGALRM, ring)
    earlier_delay, earlier_interval = signal.setitimer(signal.ITIMER_REAL, seconds, _RETRY_SECONDS)
    try:
        yield
    finally:
        is_armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if earlier_handler is None else earlier_handler)
        if earlier_delay:  # The program's own alarm.
            signal.setitimer(signal.ITIMER_REAL, max(earlier_delay - (monotonic() - began), 1e-3), earlier_interval)
