"""Running probes in a child process, so that a crash or a hang ends only the child, and what the two exchange."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from queue import Empty, SimpleQueue
from tempfile import TemporaryFile
from threading import Thread
from time import perf_counter
from typing import Any, Literal, NamedTuple

from tunefork._config.settings import PrecisionName
from tunefork._core.errors import RunFailedError
from tunefork._kernels.candidates import Widths

# Drivers write to the same stream, so the child's own lines begin with this.
MARK = "tunefork-probe: "
# The first probe in each precision. Even asking whether a device has the precision takes a product.
FOUNDATION = "matmul"
SECONDS_FOR_A_PROBE = 60
Status = Literal["passed", "failed", "skipped"]


class Task(NamedTuple):
    name: str
    precision: PrecisionName

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}"


@dataclass(frozen=True)
class Subject:
    """What is tested."""

    device: str
    widths: Widths = field(default_factory=Widths)
    # The hub name or folder whose config the training steps are built from. None is a small Llama.
    model: str | None = None
    trust_remote_code: bool = False
    # Before a run: whatever the widths, the host holds and computes little.
    quick: bool = False
    # By a task's name, the operator and the kernel, as "module:name", that it is to check and time, and the `Tree`.
    kernels: dict[str, tuple[str, str, Any]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Result:
    name: str
    precision: PrecisionName
    status: Status
    detail: str = ""
    # Of the comparison that came nearest to its limit, or broke it. None where there is no finite one.
    gap: float | None = None
    limit: float | None = None
    seconds: float = 0.0
    # In a training step, where the device first departs from the CPU.
    module: str | None = None
    # An error, a crash, a time-out or a lack of memory may be the doing of another process.
    repeatable: bool = True
    # The cause and the way out, where a failure is likely not the device's fault.
    advice: str | None = None
    # Of a probe that was skipped for want of a capability: why the device lacks it.
    why_missing: str | None = None
    # Of a kernel that passed: one forward and backward call.
    kernel_seconds: float | None = None

    @property
    def task(self) -> Task:
        return Task(self.name, self.precision)

    def for_report(self) -> dict[str, Any]:
        unreported = "repeatable", "why_missing", "kernel_seconds"
        return {name: value for name, value in asdict(self).items() if name not in unreported}


# Imports from a cold network drive, and a driver's first call, can take minutes.
_SECONDS_TO_GET_READY = 300.0
_SECONDS_TO_END = 10.0
# A rank's child works alone. Libraries that saw these would take it for that rank.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class NoStartError(RunFailedError):
    """A new process did not get as far as its first probe."""

    def __init__(self, message: str, tasks: list[Task]) -> None:
        super().__init__(message)
        self.tasks_left = tasks


class _LostError(Exception):
    """The child hung or ended."""


def run_probes(subject: Subject, tasks: Sequence[Task], time_limit: float) -> Iterator[Result]:
    """Each task's result. After a child is lost, a new one takes the tasks that are left."""
    left = list(tasks)
    while left:
        with closing(_Child(subject, list(left))) as child:
            for result in child.results(time_limit):
                left.remove(result.task)
                yield result
        if child.was_lost_in_probe and result.name == FOUNDATION:
            # Each of them would be lost in the same way, and take a new process or a whole time limit to show it.
            for task in [task for task in left if task.precision == result.precision]:
                left.remove(task)
                yield Result(*task, "skipped", f"{result.task} gives no answer", repeatable=False)


class _Child:
    def __init__(self, subject: Subject, tasks: list[Task]) -> None:
        self._tasks = tasks
        self._messages: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._last_words = ""
        self.was_lost_in_probe = False
        inherited = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
        with TemporaryFile("w+") as request:
            json.dump({"subject": asdict(subject), "tasks": tasks}, request)
            request.seek(0)
            # A new interpreter: drivers do not survive a fork, and multiprocessing would run the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunefork._checks.probes.child"],
                env={**inherited, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=request,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        Thread(target=self._listen, daemon=True).start()

    def results(self, time_limit: float) -> Iterator[Result]:
        """At least one, and no more once the process is lost."""
        for number, task in enumerate(self._tasks):
            try:
                self._receive(_SECONDS_TO_GET_READY)
            except _LostError as error:
                if number == 0:
                    raise NoStartError(f"a new process cannot reach the device: {error}", self._tasks) from None
                return
            began = perf_counter()
            try:
                yield Result(**self._receive(time_limit))
            except _LostError as error:
                self.was_lost_in_probe = True
                yield Result(*task, "failed", str(error), seconds=perf_counter() - began, repeatable=False)
                return

    def close(self) -> None:
        self._process.kill()
        # A process stuck inside a driver cannot be ended, and waiting for it would hang this one too.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_END)

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(MARK):
                    self._last_words = ""
                    self._messages.put(json.JSONDecoder().raw_decode(line, len(MARK))[0])
                elif line.strip():
                    self._last_words = line.strip()[:300]
        self._messages.put(None)

    def _receive(self, seconds: float) -> dict[str, Any]:
        try:
            if (message := self._messages.get(timeout=seconds)) is not None:
                return message
            status = self._process.wait(_SECONDS_TO_END)
        except (Empty, subprocess.TimeoutExpired):
            raise _LostError(f"it hung: no answer in {seconds:g} s") from None
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        words = f", after writing: {self._last_words}" if self._last_words else ""
        raise _LostError(f"it ended its process ({cause}){words}")
