"""The signals that ask a run to stop, and getting it as far as its save when something hangs."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from tunefork._core.streams import BlockedStreams

# A dropped terminal sends SIGHUP, and Slurm's usual warning is SIGUSR1. Either may have been ignored on purpose.
_UNLESS_IGNORED = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]
# Wakes the main thread from a system call. By default it does nothing, so a late one is harmless.
_WAKE = getattr(signal, "SIGURG", None)
_WATCH_SECONDS = 0.5
_PACKAGE = str(Path(__file__).parents[1])

# For each block of `handling_stop_signals` that is open, the handlers that it replaced.
_replaced: list[dict[int, Any]] = []


class Interrupted(KeyboardInterrupt):
    """A stop has cut short the block of `interruptible`."""

    def __init__(self, signal_number: int, had_begun: bool = True) -> None:
        self.signal_number, self.had_begun = signal_number, had_begun


@dataclass
class StopRequest:
    signal_number: int = 0
    is_listening: bool = False
    may_interrupt: bool = False


_request = StopRequest()


def asked_to_stop() -> int:
    """The signal's number, or 0."""
    return _request.signal_number


def is_stop(error: BaseException) -> bool:
    """While a run listens, the user's Ctrl-C is `Interrupted`, and a bare `KeyboardInterrupt` is some code's own."""
    return bool(_request.signal_number) or (isinstance(error, KeyboardInterrupt) and not _request.is_listening)


@contextmanager
def handling_stop_signals(handler: Callable[[int], None], also: dict[int, Any] | None = None) -> Iterator[None]:
    """Only the main thread can handle signals. A fork gets the earlier handlers back."""
    numbers = [signal.SIGINT, signal.SIGTERM, *(n for n in _UNLESS_IGNORED if signal.getsignal(n) != signal.SIG_IGN)]
    handlers = dict.fromkeys(numbers, lambda number, _: handler(number)) | (also or {})
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, each) for number, each in handlers.items()} if is_main else {}
    _replaced.append(before)
    try:
        yield
    finally:
        _restore(before)
        _replaced[:] = [each for each in _replaced if each is not before]


@contextmanager
def listening_for_stop() -> Iterator[None]:
    """A signal is noted for `asked_to_stop`. A second Ctrl-C does not wait."""

    def note(number: int) -> None:
        is_impatient = _request.signal_number == number == signal.SIGINT
        _request.signal_number = number
        interrupt()
        if is_impatient:
            raise KeyboardInterrupt

    def interrupt(_: int = 0, frame: FrameType | None = None) -> None:
        if _request.may_interrupt and _request.signal_number:
            _raise_again_if_caught(frame)
            raise Interrupted(_request.signal_number)

    def watch() -> None:
        """Code may catch one interruption and hang again, and a write may wait for a reader that never reads."""
        streams = BlockedStreams()
        while not has_ended.wait(_WATCH_SECONDS):
            if _WAKE and _request.signal_number and (streams.discard() or _request.may_interrupt):
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    has_ended = threading.Event()
    try:
        with handling_stop_signals(note, {_WAKE: interrupt} if _WAKE else {}):
            _request.is_listening = True
            threading.Thread(target=watch, daemon=True).start()
            yield
    finally:
        has_ended.set()
        _forget_request()


@contextmanager
def interruptible() -> Iterator[None]:
    """A stop raises `Interrupted` in the block, which changes nothing that a run saves.

    It does so even if the block ends well: the signal may have killed its child processes, and so falsified its result.
    """
    if _request.signal_number:
        raise Interrupted(_request.signal_number, had_begun=False)
    if threading.current_thread() is not threading.main_thread():  # Signals reach no other thread.
        yield
        return
    tracer = sys.gettrace()
    try:
        _request.may_interrupt = True
        yield
    finally:
        _request.may_interrupt = False
        if _request.signal_number:
            sys.settrace(tracer)
            raise Interrupted(_request.signal_number) from None


def _raise_again_if_caught(frame: FrameType | None) -> None:
    """A loop of retries with a bare `except` would go on for ever. So the next line that it runs raises too."""

    def trace(_: FrameType, event: str, __: object) -> Any:
        if event == "line" and _request.may_interrupt:
            raise Interrupted(_request.signal_number)
        return trace

    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        sys.settrace(lambda *_: None)
        frame.f_trace, frame = trace, frame.f_back


def _forget_request() -> None:
    vars(_request).update(vars(StopRequest()))


def _restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


# A child that kept our handlers could not be terminated. Until it has its own, its signals must wait.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [number for each in _replaced for number in each])


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_forked_child() -> None:
    while _replaced:
        _restore(_replaced.pop())
    _forget_request()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
