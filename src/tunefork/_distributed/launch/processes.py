"""This host's ranks, as processes of torch's elastic launcher.

They are watched by our own supervisor: after a signal torch's allows a fixed time, and a checkpoint may need longer.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SubprocessContext

from tunefork._distributed.launch.failures import Failure, from_exit, interruption

_GRACE_SECONDS = 2
# A process that is stuck in a driver can outlast even SIGKILL.
_REAP_SECONDS = 10


class LocalRanks:
    def __init__(self, processes: Mapping[int, subprocess.Popen[bytes]], folder: Path) -> None:
        self._processes = processes
        self._folder = folder
        self._unheard = set(processes)
        self._sent: int | None = None

    @property
    def have_started(self) -> bool:
        return all((self._folder / f"{rank}.started").exists() for rank in self._processes)

    @property
    def have_ended(self) -> bool:
        return not self._unheard

    def first_result(self) -> Any:
        return self._report(min(self._processes))["result"]

    def new_failures(self) -> list[Failure]:
        failures = []
        for rank in sorted(self._unheard):
            status = self._processes[rank].poll()
            report = self._report(rank)
            if "failure" in report:
                failures.append(Failure(**report["failure"]))
            elif status is None:
                continue
            elif "result" not in report:
                failures.append(interruption(-status) if -status == self._sent else from_exit(status, rank))
            self._unheard.remove(rank)
        return failures

    def signal_once(self, signal_number: int) -> None:
        """Each rank has a session of its own, so the terminal's Ctrl-C reaches it only through here."""
        if self._sent is None:
            self._sent = signal_number
            for process in self._processes.values():
                process.send_signal(signal_number)

    def kill(self) -> None:
        """Whatever the ranks started goes with them."""
        for process in self._processes.values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        self._wait(_REAP_SECONDS)

    def end(self) -> None:
        self.signal_once(signal.SIGTERM)
        self._wait(_GRACE_SECONDS)
        self.kill()

    def _wait(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        for process in self._processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - monotonic()))

    def _report(self, rank: int) -> dict[str, Any]:
        path = self._folder / f"{rank}.json"
        return json.loads(path.read_text()) if path.exists() else {}


@contextmanager
def start_ranks(order: dict[str, Any], environments: Mapping[int, dict[str, str]]) -> Iterator[LocalRanks]:
    """One new interpreter for each rank in `environments`. None is left afterwards."""
    # Off the main thread, torch leaves our signal handlers alone. The thread must outlive the ranks, which die with it.
    with TemporaryDirectory(prefix="tunefork-") as folder, ThreadPoolExecutor(1) as parent:
        Path(folder, "order.json").write_text(json.dumps(order))
        # The ranks import from where we do, and not from a working folder that we do not.
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        arguments = ("-P", "-u", "-m", "tunefork._distributed.launch.rank", folder, str(os.getpid()))
        context = SubprocessContext(
            name="tunefork",
            entrypoint=sys.executable,
            args=dict.fromkeys(range(len(environments)), arguments),
            envs=dict(enumerate(variables | path for variables in environments.values())),
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        with _without_warnings(logging.getLogger(SubprocessContext.__module__)):
            parent.submit(context.start).result()
        started = [handler.proc for handler in context.subprocess_handlers.values()]
        ranks = LocalRanks(dict(zip(environments, started, strict=True)), Path(folder))
        try:
            yield ranks
        finally:
            ranks.end()


@contextmanager
def _without_warnings(logger: logging.Logger) -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
