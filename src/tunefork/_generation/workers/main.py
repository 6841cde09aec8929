"""A worker process. This file is run as a script, with the descriptors of its three pipes."""

import fcntl
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from inspect import isawaitable
from pathlib import Path
from types import ModuleType
from typing import Any


class _Overdue(BaseException):
    """Not an `Exception`, so that a tool's own retries do not swallow it."""


def _end_with_parent(lifeline: int) -> None:
    """The pipe closes when the parent dies, and the kernel then signals this process and its children."""
    # On Linux the default action kills, even in native code. Other systems ignore the signal.
    signal.signal(signal.SIGIO, signal.SIG_DFL if sys.platform == "linux" else lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _serve(requests: int, answers: int) -> None:
    # A bare package stands in for tunefork, whose own import would take ten times as long as the rest of the start.
    sys.modules["tunefork"] = bare = ModuleType("tunefork")
    bare.__path__ = [str(Path(__file__).parents[2])]
    from tunefork._core.streams import forgiving
    from tunefork._core.user_files import Importer, as_text, function_in, outline
    from tunefork._generation.event_loop import awaited
    from tunefork._generation.workers.channel import Channel, Kept, ProcessEndedError

    del sys.modules["tunefork"]
    importer, is_calling = Importer(), False

    def interrupt(*_: object) -> None:
        if is_calling:
            raise _Overdue

    def call(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
        nonlocal is_calling
        try:
            is_calling = True
            result = function(**keywords)
            return awaited(result) if isawaitable(result) else result
        finally:
            is_calling = False

    def find(place: Any, name: str) -> Callable[..., Any]:
        """A function in a file, or a method of an instance."""
        return function_in(importer(place), name) if type(place) is str else getattr(place, name)

    def load(paths: list[str], file: str, option: str, source: bytes) -> None:
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        importer(file, option, source)

    def score(place: str, name: str, keywords: dict[str, Any]) -> Any:
        # As in the process that trains, a reward's model needs no gradients.
        with sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext():
            return numbers(call(find(place, name), keywords))

    def numbers(value: Any) -> Any:
        """A tensor on a device could not be copied."""
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(map(numbers, value)) if isinstance(value, list | tuple) else value

    operations: dict[str, Callable[..., Any]] = {
        "load": load,
        # Pickling one of tunefork's own classes would import the whole package.
        "outline": lambda place, name: tuple(outline(find(place, name))),
        "instance": lambda place, name: Kept(call(find(place, name), {})),
        "text": lambda place, name, keywords, *if_none: as_text(call(find(place, name), keywords), *if_none),
        "score": score,
        "await": awaited,
    }
    signal.signal(signal.SIGUSR2, interrupt)
    # A fork that kept the pipe open would hide this process's death.
    os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), answers, inheritable=False))
    with open(requests, "rb") as reader, suppress(ProcessEndedError, BrokenPipeError), open(answers, "wb") as writer:
        channel = Channel(reader, writer, operations)
        with forgiving("stdout", "stderr"):  # A lost terminal must not fail a reward that prints.
            channel.serve()


if __name__ == "__main__":
    _requests, _answers, _lifeline = map(int, sys.argv[1:])
    for _each in (_requests, _answers, _lifeline):
        os.set_inheritable(_each, False)
    _end_with_parent(_lifeline)
    _serve(_requests, _answers)
