"""Calls between two processes. A value is copied, and an object with an identity stays where it is, behind a `Remote`.

So a reward reads an episode's environment, with its open connections, in the process that ran the episode's tools.
"""
# A `Remote` passes every public name on to its object, so its own attributes are private.
# ruff: noqa: SLF001

import io
import operator
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping
from functools import partialmethod, reduce
from itertools import count
from types import FunctionType, ModuleType
from typing import IO, Any

from tunefork._core.errors import RefusedError, first_line
from tunefork._core.user_files import MODULE_PREFIX, import_file, lines_of

_PLAIN = {type(None), bool, int, float, str, bytes, list, tuple, dict}
# An error keeps its name on the other side, and is an instance of the first of these that it was.
_ERROR_KINDS = RefusedError, AttributeError, StopIteration, KeyError, IndexError, TypeError, ValueError, OSError
# What a `Remote` passes on, by the name of the special method.
_FORWARDED: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (getattr, setattr, bool, float, hash, int, iter, len, next, repr, str)},
    **{name: getattr(operator, name) for name in ("call", "contains", "getitem", "setitem", "eq")},
    "fspath": lambda target: target.__fspath__(),
    "enter": lambda target: target.__enter__(),
    "exit": lambda target, kind, error, _: target.__exit__(kind, error, None),
}


class ProcessEndedError(Exception):
    """The process on the other side has died, or has been ended."""

    def __str__(self) -> str:
        return " ".join(["its worker process has ended", *self.args])


class Kept:
    """Sends a `Remote` of something that would otherwise be copied."""

    def __init__(self, target: object) -> None:
        self.target = target


class Channel:
    """While one side waits for an answer, it answers the other side's requests."""

    def __init__(
        self,
        reader: IO[bytes],
        writer: IO[bytes],
        operations: Mapping[str, Callable[..., Any]],
        is_stop: Callable[[BaseException], bool] = lambda _: False,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """An operation's error goes to the other side, unless it `is_stop`."""
        self._reader, self._writer, self._is_stop, self._on_end = reader, writer, is_stop, on_end
        self._operations = {**_FORWARDED, **operations}
        self._lent: dict[int, object] = {}
        self._numbers = count()
        # Of the other side's objects, those that this side no longer refers to.
        self.released: deque[int] = deque()
        self._releasing: list[int] = []
        self.lock = threading.RLock()
        self.has_ended = False
        # The thread that waits for an answer.
        self.waiter: int | None = None

    def request(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self.lock:
            question, outer = self._dumps((operation, arguments, keywords)), self.waiter
            try:
                self.waiter = threading.get_ident()
                self._send("request", question)
                while (message := self._receive())[0] == "request":
                    self._send(*self._answer(message[1]))
            except BaseException:  # After an interruption, the late answer would be taken for the next one.
                self.has_ended = True
                self._on_end()
                raise
            finally:
                self.waiter = outer
        kind, payload = message
        if kind == "error":
            name, base, text, lines = payload
            raise type(name, (base,), {"remote_lines": lines, "__str__": lambda _: text})()
        return self._loads(payload)

    def serve(self) -> None:
        """Until the other side hangs up, which raises `ProcessEndedError`."""
        while True:
            self._send(*self._answer(self._receive()[1]))

    def _answer(self, payload: bytes) -> tuple[str, Any]:
        try:
            operation, arguments, keywords = self._loads(payload)
            result = self._operations[operation](*arguments, **keywords)
            try:
                return "result", self._dumps(result)
            except (pickle.PicklingError, TypeError, AttributeError):
                return "result", self._dumps(Kept(result))
        except BaseException as error:
            if self._is_stop(error):
                raise
            base = next((kind for kind in _ERROR_KINDS if isinstance(error, kind)), Exception)
            return "error", (type(error).__name__, base, first_line(error), lines_of(error))

    def _send(self, kind: str, payload: Any) -> None:
        if self.has_ended:
            raise ProcessEndedError
        # One message later, since this one may still name them.
        released, self._releasing = self._releasing, [self.released.popleft() for _ in range(len(self.released))]
        try:
            self._writer.write(pickle.dumps((kind, payload, released)))
            self._writer.flush()
        except (OSError, ValueError):
            raise ProcessEndedError from None

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, payload, released = pickle.load(self._reader)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            raise ProcessEndedError from None
        for number in released:
            del self._lent[number]
        return kind, payload

    def _dumps(self, value: Any) -> bytes:
        buffer = io.BytesIO()
        _Pickler(buffer, self).dump(value)
        return buffer.getvalue()

    def _loads(self, payload: bytes) -> Any:
        return _Unpickler(io.BytesIO(payload), self).load()

    def name_of(self, value: Any) -> tuple[Any, ...] | None:
        """None for what is copied."""
        kind = type(value)
        if kind in _PLAIN:
            return None
        if kind is Remote and value._channel is self:
            return "yours", value._number
        if issubclass(kind, type | FunctionType):
            module = sys.modules.get(value.__module__)
            if not (module and module.__name__.startswith(MODULE_PREFIX)):
                return None
            if "<" not in value.__qualname__:
                return "defined", module.__name__, module.__file__, value.__qualname__
        elif kind not in (Remote, Kept) and _is_value(value):
            return None
        self._lent[number := next(self._numbers)] = value.target if kind is Kept else value
        return "mine", number

    def named(self, kind: str, *name: Any) -> Any:
        if kind == "defined":
            module, file, path = name
            return reduce(getattr, path.split("."), sys.modules.get(module) or import_file(file, "tools"))
        return self._lent[name[0]] if kind == "yours" else Remote(self, name[0])


def _is_value(value: object) -> bool:
    """It says how it compares or how it is pickled, and is no bound method."""
    if callable(value) and not isinstance(getattr(value, "__self__", None), ModuleType | None):
        return False
    return any(
        getattr(type(value), name) is not getattr(object, name) for name in ("__eq__", "__reduce__", "__reduce_ex__")
    )


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], channel: Channel) -> None:
        super().__init__(file)
        self._channel = channel

    def persistent_id(self, value: Any) -> Any:
        return self._channel.name_of(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], channel: Channel) -> None:
        super().__init__(file)
        self._channel = channel

    def persistent_load(self, name: Any) -> Any:
        return self._channel.named(*name)


class Remote:
    """Stands for an object in the other process."""

    __slots__ = "_channel", "_number"
    _channel: Channel
    _number: int

    def __init__(self, channel: Channel, number: int) -> None:
        object.__setattr__(self, "_channel", channel)
        object.__setattr__(self, "_number", number)

    def __del__(self) -> None:
        self._channel.released.append(self._number)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self._forward("getattr", "__class__")

    def __await__(self) -> Generator[None, None, Any]:
        yield
        return self._forward("await")

    def _forward(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self._channel.request(operation, self, *arguments, **keywords)


for _name in _FORWARDED:
    setattr(Remote, f"__{_name}__", partialmethod(Remote._forward, _name))


def channel_of(remote: Remote) -> Channel:
    return remote._channel


def is_lost(value: object) -> bool:
    """Whether it stands for an object whose process has ended."""
    return type(value) is Remote and value._channel.has_ended
