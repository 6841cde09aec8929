"""Why a rank or a host ended badly, in a form that crosses processes; and which of several is the cause.

Elastic's `ProcessFailure` keeps an error only as text, and its time in whole seconds: too coarse to find the first.
"""

import re
import signal
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from time import time

from tunefork._core import errors
from tunefork._core.errors import RunFailedError, RunStoppedError, TuneforkError, first_line

_LOST_PEER = re.compile(
    r"connection (was likely )?(closed|reset|refused)|broken pipe|remote process exited|failed to recv", re.IGNORECASE
)


class Kind(IntEnum):
    """The likeliest cause first."""

    FAULT = 0
    # A signal that the rank was not ready for. Its peers may wait for it for ever.
    INTERRUPTED = 1
    # Also what a host sees when another leaves because of one of the above.
    LOST_HOST = 2
    # A rank that saved and stopped, as its peers are about to.
    STOPPED = 3
    # What the others see when one rank dies.
    LOST_PEER = 4


@dataclass(frozen=True)
class Failure:
    message: str
    kind: int = Kind.FAULT
    error_class: str = RunFailedError.__name__
    exit_status: int = RunFailedError.exit_status
    traceback: str = ""
    time: float = field(default_factory=time)

    def error(self) -> TuneforkError:
        error: TuneforkError = getattr(errors, self.error_class)(self.message)
        error.exit_status = self.exit_status
        return error


def root_cause(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=lambda failure: (failure.kind, failure.time))


def interruption(signal_number: int) -> Failure:
    message = f"Stopped at once by {signal.Signals(signal_number).name}, without saving."
    return Failure(message, Kind.INTERRUPTED, RunStoppedError.__name__, 128 + signal_number)


def from_error(error: BaseException, rank: int) -> Failure:
    if isinstance(error, KeyboardInterrupt):
        return interruption(signal.SIGINT)
    if isinstance(error, TuneforkError):
        known = next(parent for parent in type(error).__mro__ if parent.__module__ == errors.__name__)
        kind = Kind.STOPPED if isinstance(error, RunStoppedError) else Kind.FAULT
        return Failure(str(error), kind, known.__name__, error.exit_status)
    return Failure(
        f"Rank {rank} failed with {type(error).__name__}: {first_line(error)}",
        Kind.LOST_PEER if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) else Kind.FAULT,
        traceback="".join(traceback.format_exception(error)).rstrip(),
    )


def from_exit(status: int, rank: int) -> Failure:
    """For a rank that left no report."""
    if status >= 0:
        return Failure(f"Rank {rank} exited with status {status} before it had finished.")
    name = {member.value: member.name for member in signal.Signals}.get(-status, f"signal {-status}")
    hint = " The system does that when the host runs out of memory." if name == "SIGKILL" else ""
    return Failure(f"Rank {rank} was killed by {name}.{hint}")
