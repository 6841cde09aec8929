"""Watching a job until it ends, and passing signals on to its ranks."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, sleep

from tunefork._distributed.launch.failures import Failure, Kind, interruption, root_cause
from tunefork._distributed.launch.links import OtherHosts
from tunefork._distributed.launch.processes import LocalRanks

_POLL_SECONDS = 0.05
# How long a lost connection waits for the news of what caused it.
_CAUSE_SECONDS = 3


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are added to the list instead of ending this process."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def supervise(ranks: LocalRanks, others: OtherHosts, signals: list[int], time_limit: float | None) -> Failure | None:
    """Returns when every rank of every host has ended, or as soon as it is clear why the job cannot go on."""
    limit = math.inf if time_limit is None else monotonic() + time_limit
    give_up = math.inf
    failures: list[Failure] = []
    while True:
        own = _obey(signals, ranks) or ranks.new_failures()
        if monotonic() > limit:
            own.append(Failure(f"The ranks did not finish within {time_limit:g} s, and were ended."))
        for failure in own:
            others.tell_failure(failure)
        if ranks.have_ended:
            others.tell_ended()
        failures += own + others.new_failures()
        kinds = {failure.kind for failure in failures}
        if Kind.LOST_PEER in kinds:
            give_up = min(give_up, monotonic() + _CAUSE_SECONDS)
        if others.have_ended or kinds - {Kind.STOPPED, Kind.LOST_PEER} or monotonic() > give_up:
            return root_cause(failures) if failures else None
        sleep(_POLL_SECONDS)


def _obey(signals: list[int], ranks: LocalRanks) -> list[Failure]:
    if not signals:
        return []
    # A repeated SIGTERM is not impatience: some tools send it to the process and to its group.
    if signal.SIGINT in signals[1:] or not ranks.have_started:
        ranks.kill()
        return [interruption(signals[-1])]
    ranks.signal_once(signals[0])
    return []
