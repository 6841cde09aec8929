"""A sign of life while a run starts, which is mostly spent inside libraries that say nothing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from tunefork._core import terminal

_QUIET_SECONDS = 1.2
# A log needs fewer lines once it is clear that this will take long.
_PATIENT_AFTER_SECONDS, _PATIENT_QUIET_SECONDS = 60, 20

_ends: list[threading.Event] = []


@contextmanager
def heartbeat() -> Iterator[None]:
    """Until the block ends, or `end_heartbeat` is called."""
    began, end = monotonic(), threading.Event()

    def beat() -> None:
        while not end.wait(0.1):
            seconds, stream = monotonic() - began, terminal.stderr
            is_patient = seconds > _PATIENT_AFTER_SECONDS and not stream.is_terminal
            if monotonic() - max(began, stream.said_at) > (_PATIENT_QUIET_SECONDS if is_patient else _QUIET_SECONDS):
                with suppress(OSError, ValueError):  # The stream may be gone.
                    terminal.say_in_passing(f"starting ({seconds:.0f} s)")

    # A notebook shows that its cell is running.
    if not _ends and not terminal.stderr.is_jupyter:
        threading.Thread(target=beat, daemon=True).start()
    _ends.append(end)
    try:
        yield
    finally:
        end.set()
        _ends.remove(end)


def end_heartbeat() -> None:
    for end in _ends:
        end.set()
