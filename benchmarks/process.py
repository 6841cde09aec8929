"""Run a Python module as a child process, and read its wall time and peak resident memory.

Linux starts a child's peak at that of its parent, so the parent must stay small: it never imports torch.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

# A child is ended before the machine swaps, or the kernel picks a process to kill.
_LEAST_FREE_SHARE = 0.03
_POLL_SECONDS = 0.05
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
OUT_OF_MEMORY = "out of memory"
# By `time.monotonic`. A child that runs past it is ended.
deadline = math.inf


class BenchmarkError(Exception):
    """The benchmark cannot go on."""


class PastDeadlineError(BenchmarkError):
    """The time that was given is used up."""


@dataclass(frozen=True)
class Child:
    status: int
    """The exit status, or minus the signal that ended it."""
    stdout: str
    stderr: str
    seconds: float
    peak_resident_bytes: int
    started_at: float
    """By the clock that dates files."""

    @property
    def failure(self) -> str | None:
        if self.status == 0:
            return None
        last_line = self.stderr.strip().rpartition("\n")[2]
        if self.status == -signal.SIGKILL or OUT_OF_MEMORY in last_line.lower():
            return OUT_OF_MEMORY
        return f"failed with status {self.status}: {last_line}"

    def checked(self, name: str) -> "Child":
        if self.failure:
            raise BenchmarkError(f"{self.stderr}\n{name}: {self.failure}".strip())
        return self


def run_module(
    module: str, *arguments: object, threads: int | None = None, variables: Mapping[str, str] | None = None
) -> Child:
    limits = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads)) if threads else {}
    environment = {**os.environ, **limits, **(variables or {})}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, started_at = time.perf_counter(), time.time()
        with subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment) as process:
            process.returncode, peak = _wait(process.pid)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        return Child(process.returncode, stdout.read(), stderr.read(), seconds, peak, started_at)


def _wait(pid: int) -> tuple[int, int]:
    while True:
        ended, status, usage = os.wait4(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status), usage.ru_maxrss * _MAXRSS_UNIT
        if time.monotonic() > deadline:
            child = psutil.Process(pid)
            for each in [*child.children(recursive=True), child]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            raise PastDeadlineError("the time was up")
        memory = psutil.virtual_memory()
        if memory.available < _LEAST_FREE_SHARE * memory.total:
            os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
