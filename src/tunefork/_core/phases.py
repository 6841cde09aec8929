"""Saying what a command waits for. A terminal shows the phase with its time and its progress; a log gets one line."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from tunefork._core.terminal import erase_passing_line, say, say_in_passing, stderr

T = TypeVar("T")

_QUIET_SECONDS, _SECONDS_BETWEEN_LOOKS = 1.0, 0.2
# A log also gets the count of a long phase, this often.
_SECONDS_BETWEEN_COUNTS = 60
_BAR_WIDTH = 16


@dataclass(eq=False)
class _Phase:
    name: str
    total: int
    count_done: Callable[[], int] | None
    began: float = field(default_factory=monotonic)
    is_shown: bool = True

    def count(self) -> str:
        if not self.count_done:
            return ""
        return f" {self.count_done():,}" + (f"/{self.total:,}" if self.total else "")

    def line(self) -> str:
        bar = ""
        if self.count_done and self.total:
            bar = f" [{'#' * (_BAR_WIDTH * self.count_done() // self.total):.<{_BAR_WIDTH}}]"
        return f"{self.name}{bar}{self.count()} ({monotonic() - self.began:.0f} s)"


# The innermost comes last.
_phases: list[_Phase] = []
# A progress bar owns the terminal's last line, so while one is drawn, it shows the phase.
_bars: list[Callable[[str], None]] = []


@contextmanager
def phase(name: str, total: int = 0, count_done: Callable[[], int] | None = None) -> Iterator[None]:
    """`name` is shown once the block has kept the user waiting. Another thread calls `count_done`.

    Without a `total`, the count has no bar.
    """
    own, end = _Phase(name, total, count_done), threading.Event()
    # A notebook shows that its cell is running.
    watcher = None if _phases or stderr.is_jupyter else threading.Thread(target=_watch, args=[own, end], daemon=True)
    _phases.append(own)
    try:
        if watcher:
            watcher.start()
        yield
    finally:
        _phases.remove(own)
        end.set()
        if watcher and watcher.is_alive():
            watcher.join()
            erase_passing_line()


def counting(name: str, items: Collection[T]) -> Iterator[T]:
    """The items, in a phase that lasts as long as the loop over them."""
    done = 0
    with phase(name, len(items), lambda: done):
        for item in items:
            yield item
            done += 1


def end_open_phases() -> None:
    """Something else shows the progress from here on. Phases that begin later are still shown."""
    for each in _phases:
        each.is_shown = False


@contextmanager
def shown_by(bar: Callable[[str], None]) -> Iterator[None]:
    _bars.append(bar)
    erase_passing_line()
    try:
        yield
    finally:
        _bars.remove(bar)


def _watch(outermost: _Phase, end: threading.Event) -> None:
    logged: set[str] = set()
    while not end.wait(_SECONDS_BETWEEN_LOOKS):
        now = monotonic()
        waited = [each for each in list(_phases) if each.is_shown and now - each.began > _QUIET_SECONDS]
        with suppress(OSError, ValueError):  # The stream may be gone.
            if bars := list(_bars):
                bars[-1](waited[-1].line() if waited else "")
            elif not waited:
                erase_passing_line()
            elif stderr.is_terminal:
                if now - stderr.said_at > _QUIET_SECONDS:
                    say_in_passing(waited[-1].line())
            elif _is_due_in_log(own := waited[-1], logged, outermost):
                logged.add(own.name)
                say(own.name + own.count())


def _is_due_in_log(own: _Phase, logged: set[str], outermost: _Phase) -> bool:
    if own.name in logged:
        return bool(own.count_done) and monotonic() - stderr.said_at > _SECONDS_BETWEEN_COUNTS
    # After any other line, "starting" would come too late.
    return own.name != outermost.name or stderr.said_at < outermost.began
