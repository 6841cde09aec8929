"""The ways in which a command ends badly, and the exit status of each."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches


class TuneforkError(Exception):
    """A problem whose message is the whole story: the cause and the way out."""

    exit_status = 1


class RefusedError(TuneforkError):
    """The request or its input cannot be served."""

    exit_status = 2


class RunFailedError(TuneforkError):
    """A run or a check began and did not end well."""


class PreparationError(RunFailedError):
    """A step's inputs could not be made, as when a reward raises. All ranks raise it alike, so the run can save."""

    def __init__(self, message: str, signal_number: int = 0) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        """Of the signal that cut the work short, if one did."""


class RankOutOfMemoryError(RunFailedError):
    """One of several ranks ran out of memory in a step. The job could go on if it were started again."""

    def __init__(self, message: str, settings: Mapping[str, int] | None = None) -> None:
        super().__init__(message)
        self.settings = {name: value for name, value in (settings or {}).items() if value}
        """Those with which the step needs less. A switch that is off is left out, so that it stays automatic."""


class RunStoppedError(TuneforkError):
    """Ctrl-C or another signal ended a run, which saved a checkpoint first."""

    def __init__(self, message: str, signal_number: int = 2) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@contextmanager
def refusing_unusable_paths() -> Iterator[None]:
    """Even asking whether a path exists raises where a folder cannot be entered, or a name is too long."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.ENAMETOOLONG) or not error.filename:
            raise
        raise RefusedError(f"Cannot use {error.filename}: {error.strerror}.") from error


@contextmanager
def as_os_errors() -> Iterator[None]:
    """The tokenizers library reports a full disk as a plain `Exception`."""
    try:
        yield
    except Exception as error:
        if type(error) is not Exception or "(os error" not in str(error):
            raise
        raise OSError(str(error)) from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word; empty if none is near."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.55)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to stand inside one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
