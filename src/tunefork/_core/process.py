"""A quick start and a quick exit.

The shortcuts here last as long as the process, so only the `tunefork` command takes them. A program that imports
tunefork keeps its garbage collector, its transformers and its exit as they were.
"""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

_is_command = False


def begin_command() -> None:
    global _is_command
    _is_command = True
    # Python's own exit must collect frozen objects too: users' files may be among them, and Triton reports leaks.
    atexit.register(gc.unfreeze)


@contextmanager
def importing() -> Iterator[None]:
    """torch and transformers make a million objects that all stay, and the collector would scan them repeatedly."""
    # Frozen weights would never be freed. Whatever loads weights imports peft first.
    freezes = _is_command and "peft" not in sys.modules
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freezes:
            gc.freeze()
        if was_enabled:
            gc.enable()


def import_transformers_without_torch() -> None:
    """From then on transformers has configs and tokenizers, and no models. It looks for torch only once."""
    if not _is_command or "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    logging.getLogger("transformers").addFilter(lambda line: "PyTorch was not found" not in line.getMessage())
    try:
        with importing():
            import_module("transformers")
    finally:
        del sys.modules["torch"]


def skip_teardown(status: int) -> None:
    """Python still waits for threads and runs every exit handler, but does not spend seconds on freeing objects."""
    # `atexit` releases its handlers' arguments after the last handler has run.
    atexit.register(id, _ExitWhenReleased(status))


class _ExitWhenReleased:
    def __init__(self, status: int) -> None:
        self._status = status

    def __del__(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # The reader may be gone.
                stream.flush()
        os._exit(self._status)
