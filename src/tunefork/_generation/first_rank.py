"""Work that rank 0 does for all, such as running users' code, so that it does not depend on the number of ranks."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tunefork._core.errors import PreparationError
from tunefork._core.stopping import Interrupted, interruptible

T = TypeVar("T")


class Peers(Protocol):
    """As much of `Ranks` as is needed here, without torch."""

    @property
    def is_first(self) -> bool: ...

    def broadcast_object(self, value: T) -> T: ...


def on_first_rank(ranks: Peers, work: Callable[[], T], if_stopped: str) -> T:
    """All ranks call this, and all return or raise the same. A stop signal cuts the work short."""

    def until_stopped() -> T | None:
        if not ranks.is_first:
            return None
        try:
            with interruptible():
                return work()
        except Interrupted as stop:
            raise PreparationError(if_stopped if stop.had_begun else "", stop.signal_number) from None

    return as_first_rank_has_it(ranks, until_stopped)


def as_first_rank_has_it(ranks: Peers, work: Callable[[], Any]) -> Any:
    """Each rank does the work, and gets rank 0's result or failure."""
    result, failure = None, None
    try:
        result = work()
    except PreparationError as error:
        failure = str(error), error.signal_number
    result, failure = ranks.broadcast_object((result, failure))
    if failure:
        raise PreparationError(*failure)
    return result
