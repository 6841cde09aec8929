"""Work that is not the device's, such as running users' code: one rank of a host does it, and all get the result."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tunefork._core.errors import PreparationError
from tunefork._core.stopping import Interrupted, interruptible

if TYPE_CHECKING:
    from tunefork._distributed.ranks import Ranks

T = TypeVar("T")


class Peers(Protocol):
    """As much of `Ranks` as `on_first_rank` needs, without torch."""

    @property
    def is_first(self) -> bool: ...

    def broadcast_object(self, value: T) -> T: ...


class Hosts:
    """Each host takes a run of a rollout's groups, for their tools and their rewards. All ranks make the same calls."""

    def __init__(self, ranks: "Ranks") -> None:
        self._ranks, self._firsts = ranks, ranks.first_on_hosts
        self.seconds_waited = 0.0

    def share(self, groups: int) -> slice:
        """Empty on all but a host's first rank."""
        if self._ranks.rank not in self._firsts:
            return slice(0)
        host, hosts = self._firsts.index(self._ranks.rank), len(self._firsts)
        return slice(groups * host // hosts, groups * (host + 1) // hosts)

    def each(self, work: Callable[[], T], if_stopped: str) -> list[T]:
        """Host by host. All ranks return or raise the same, and a stop signal cuts the work short."""
        began, works = monotonic(), self._ranks.rank in self._firsts
        outcomes = self._ranks.all_gather_object(_outcome(partial(_until_stopped, work, if_stopped)) if works else None)
        self.seconds_waited += monotonic() - began
        return [_result(*each) for each in outcomes if each]


def on_first_rank(ranks: Peers, work: Callable[[], T], if_stopped: str) -> T:
    """All ranks call this, and all return or raise the same. A stop signal cuts the work short."""
    return as_first_rank_has_it(ranks, lambda: _until_stopped(work, if_stopped) if ranks.is_first else None)


def as_first_rank_has_it(ranks: Peers, work: Callable[[], Any]) -> Any:
    """Each rank does the work, and gets rank 0's result or failure."""
    return _result(*ranks.broadcast_object(_outcome(work)))


def _until_stopped(work: Callable[[], T], if_stopped: str) -> T:
    try:
        with interruptible():
            return work()
    except Interrupted as stop:
        raise PreparationError(if_stopped if stop.had_begun else "", stop.signal_number) from None


def _outcome(work: Callable[[], Any]) -> tuple[Any, tuple[str, int] | None]:
    try:
        return work(), None
    except PreparationError as error:
        return None, (str(error), error.signal_number)


def _result(result: Any, failure: tuple[str, int] | None) -> Any:
    if failure:
        raise PreparationError(*failure)
    return result
