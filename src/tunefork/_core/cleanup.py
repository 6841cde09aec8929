"""Giving back what a command has taken outside its own process, such as workers, however the command ends."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

_innermost: ContextVar[ExitStack | None] = ContextVar("cleanup", default=None)


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Surrounds a command."""
    with ExitStack() as stack:
        stack.callback(_innermost.reset, _innermost.set(stack))
        yield


def at_end_of_command(clean_up: Callable[[], None]) -> None:
    if stack := _innermost.get():
        stack.callback(clean_up)
