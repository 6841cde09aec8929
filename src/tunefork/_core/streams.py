"""stdout and stderr for work that matters more than what it prints."""

import os
import select
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CHECKS_BEFORE_DISCARDING = 4


def discard_output(descriptor: int) -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)


@contextmanager
def forgiving(*names: str) -> Iterator[None]:
    """Once a write fails, as to a closed pipe or a lost terminal, the stream's text goes nowhere."""
    for name in names:
        if getattr(sys, name) is None:  # It was closed from the start.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    streams = {name: _Forgiving(getattr(sys, name)) for name in names}
    vars(sys).update(streams)
    try:
        yield
    finally:
        for name, stream in streams.items():
            stream.flush()
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.wrapped)


class _Forgiving:
    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def write(self, text: str) -> int:
        self._attempt(self.wrapped.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.wrapped.flush)

    def isatty(self) -> bool:
        return not getattr(self.wrapped, "closed", False) and self.wrapped.isatty()

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        if getattr(self.wrapped, "closed", False):
            return
        try:
            action(*arguments)
        except BlockingIOError:
            pass  # Its reader may yet catch up.
        except OSError:
            # Libraries and child processes write to the descriptor too, and Python flushes once more at exit.
            with suppress(OSError, ValueError, AttributeError):
                discard_output(self.wrapped.fileno())


class BlockedStreams:
    """Finds a pipe that nobody reads, or a terminal that Ctrl-S has stopped."""

    def __init__(self) -> None:
        self._checks_blocked: Counter[int] = Counter()

    def discard(self) -> bool:
        """Call it now and then. True once it has given up on a stream, whose writer must then be woken."""
        has_discarded = False
        for descriptor in (1, 2):
            with suppress(OSError):  # A closed one blocks nothing.
                is_blocked = not select.select([], [descriptor], [], 0)[1]
                self._checks_blocked[descriptor] = self._checks_blocked[descriptor] + 1 if is_blocked else 0
                if self._checks_blocked[descriptor] >= _CHECKS_BEFORE_DISCARDING:
                    discard_output(descriptor)
                    has_discarded = True
        return has_discarded
