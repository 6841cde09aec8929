"""One host's agent: it starts a worker for each rank, watches them, and starts them again if one dies.

torch's elastic starts and ends the workers. Its own agent cannot watch them for us: it gives a rank a fixed time to
save after a signal, and tells the other hosts nothing of a failure. Its `wait` also ends every rank once one exits with
an error, which would cut short a rank that is still saving.
"""

import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SubprocessContext

from tunefork._config import LaunchSettings
from tunefork._core.phases import end_open_phases
from tunefork._core.stopping import handling_stop_signals
from tunefork._core.terminal import say
from tunefork._devices import Device
from tunefork._distributed.interfaces import pinned_to
from tunefork._distributed.launch import worker
from tunefork._distributed.launch.rendezvous import Message, OtherHosts, rendezvous, serving_store
from tunefork._distributed.launch.worker import Failure, Kind, Placement, Restart, from_exit, interruption, root_cause

_POLL_SECONDS = 0.05
# How long a lost connection waits for the news of what caused it.
_CAUSE_SECONDS = 3
_GRACE_SECONDS = 2
# A process that is stuck in a driver can outlast even SIGKILL.
_REAP_SECONDS = 10


def run_agent(
    call: partial[Any],
    settings: LaunchSettings,
    device: Device,
    count: int,
    mask: dict[str, str],
    limit: float | None,
    restart: Restart | None,
) -> Any:
    """Make `call` on `count` ranks of this host, and give the result of the first. `limit` is in seconds."""
    signals: list[int] = []
    meeting = rendezvous(settings, count, call.func.__name__)
    with meeting as (first, address, others), handling_stop_signals(signals.append), ExitStack() as stores:
        variables = _defaults(device, count, address, settings.nodes == 1) | mask

        def decide(restart: Restart) -> Message:
            # The old store still holds the addresses of the ranks that have gone.
            return {"changes": restart(cause, workers.note), "port": stores.enter_context(serving_store(address))}

        while True:
            with _start_workers(call, first, variables, mask) as workers:
                end_open_phases()  # Rank 0 shows its own.
                failures = _monitor(workers, others, signals, limit)
            if not failures:
                return workers.results[first.rank]
            cause = root_cause(failures)
            is_final = cause.retry_with is None or any(
                each.kind not in (Kind.FAULT, Kind.LOST_PEER) for each in failures
            )
            if is_final or not restart:
                break
            if not (decision := others.agree_on_restart(partial(decide, restart), lambda: bool(signals))):
                break
            call, first = partial(call, restart=decision["changes"]), replace(first, port=decision["port"])
    if cause.traceback:
        say(cause.traceback)
    raise cause.error()


def _defaults(device: Device, count: int, address: str, is_one_host: bool) -> dict[str, str]:
    """What the ranks get unless the user has set it."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        # Otherwise each rank warns of every lost connection and of every address without a name.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    return unset | pinned_to(address, device, is_one_host)


class _Workers:
    def __init__(self, context: SubprocessContext, first_rank: int, folder: Path) -> None:
        self._context = context
        self._folder = folder
        self._forwarded: int | None = None
        self.running = {first_rank + local: handler.proc for local, handler in context.subprocess_handlers.items()}
        self.results: dict[int, Any] = {}
        # What rank 0 has left, once it has ended.
        self.note: dict[str, Any] = {}

    def new_failures(self) -> list[Failure]:
        # Not `context.wait`: once one rank has saved and exited, it would end those that are still saving.
        failures = []
        for rank, process in list(self.running.items()):
            status = process.poll()
            report = worker.read_report(self._folder, rank)
            if "failure" in report:
                failures.append(report["failure"])
            elif status is None:
                continue
            elif "result" in report:
                self.results[rank] = report["result"]
            else:
                failures.append(interruption(-status) if -status == self._forwarded else from_exit(status, rank))
            del self.running[rank]
        return failures

    def forward(self, signals: list[int]) -> list[Failure]:
        """Each worker has a session of its own, so the terminal's Ctrl-C reaches it only through here."""
        if not signals:
            return []
        have_started = all(worker.read_report(self._folder, rank) for rank in self.running)
        # A repeated SIGTERM is not impatience: some tools send it to the process and to its group.
        if signal.SIGINT in signals[1:] or not have_started:
            self.kill()
            return [interruption(signals[-1])]
        if self._forwarded is None:
            self._forwarded = signals[0]
            for process in self.running.values():
                process.send_signal(signals[0])
        return []

    def kill(self) -> None:
        # `close` passes over a worker that has exited, and would leave the processes that it started.
        for pid in self._context.pids().values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
        self._context.close(signal.SIGKILL, _REAP_SECONDS)
        self.note = worker.read_note(self._folder)


@contextmanager
def _start_workers(
    call: Callable[[], Any], first: Placement, variables: dict[str, str], mask: dict[str, str]
) -> Iterator[_Workers]:
    """One new interpreter for each of this host's ranks. None is left afterwards."""
    variables = variables | {
        # The ranks join the agent's store instead of opening one.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        # They import from where we do, and not from a working folder that we do not.
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    environments = {
        local: variables | replace(first, rank=first.rank + local, local_rank=local).environment()
        for local in range(first.local_size)
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="tunefork-")))
        # Elastic warns of every signal that it sends, and of being started off the main thread.
        logger = logging.getLogger(SubprocessContext.__module__)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        # A program, not a function: elastic would start that with multiprocessing, which needs a `__main__` guard.
        arguments = dict.fromkeys(environments, worker.prepare(folder, call, mask))
        context = SubprocessContext("tunefork", sys.executable, arguments, environments, DefaultLogsSpecs(str(folder)))
        # Off the main thread, it leaves our signal handlers alone. That thread must last: the workers die with it.
        stack.enter_context(ThreadPoolExecutor(1)).submit(context.start).result()
        workers = _Workers(context, first.rank, folder)
        stack.callback(workers.kill)
        stack.callback(context.close, signal.SIGTERM, _GRACE_SECONDS)
        yield workers


def _monitor(workers: _Workers, others: OtherHosts, signals: list[int], limit: float | None) -> list[Failure]:
    """Returns when every rank of every host has ended, or as soon as it is clear why the job cannot go on."""
    deadline = math.inf if limit is None else monotonic() + limit
    give_up = math.inf
    failures: list[Failure] = []
    while True:
        own = workers.forward(signals) or workers.new_failures()
        if monotonic() > deadline:
            own.append(Failure(f"The ranks did not finish within {limit:g} s, and were ended."))
        failures += own + others.exchange(own, has_ended=not workers.running)
        kinds = {failure.kind for failure in failures}
        if Kind.LOST_PEER in kinds:
            give_up = min(give_up, monotonic() + _CAUSE_SECONDS)
        if not others.running or kinds - {Kind.STOPPED, Kind.LOST_PEER} or monotonic() > give_up:
            return failures
        sleep(_POLL_SECONDS)
