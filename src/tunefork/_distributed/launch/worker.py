"""One rank's process: its place in the job, running its function, and reporting why it failed."""

import ctypes
import logging
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

from tunefork._core import errors, terminal
from tunefork._core.errors import (
    RankOutOfMemoryError,
    RefusedError,
    RunFailedError,
    RunStoppedError,
    TuneforkError,
    first_line,
)
from tunefork._core.files import atomic_write


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    def environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def torchrun_placement() -> Placement | None:
    variables = os.environ
    if "RANK" not in variables or "WORLD_SIZE" not in variables:
        return None
    local_rank = int(variables.get("LOCAL_RANK", 0))
    return Placement(
        rank=int(variables["RANK"]),
        size=int(variables["WORLD_SIZE"]),
        local_rank=local_rank,
        local_size=int(variables.get("LOCAL_WORLD_SIZE", local_rank + 1)),
        address=variables.get("MASTER_ADDR", "127.0.0.1"),
        port=int(variables.get("MASTER_PORT", 29500)),
    )


def slurm_placement() -> Placement | None:
    variables = os.environ
    # A batch script has SLURM_NTASKS too, though it is one process. Only srun sets a step's variables.
    size = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or _is_in_a_slurm_shell():
        return None
    # Distinct for neighbouring jobs and for the steps of one, and below the ports that the system hands out.
    port = 20000 + (int(variables["SLURM_JOB_ID"]) * 37 + int(variables.get("SLURM_STEP_ID", 0))) % 12000
    return Placement(
        rank=int(variables["SLURM_PROCID"]),
        size=size,
        local_rank=int(variables["SLURM_LOCALID"]),
        local_size=tasks_on_each_host(variables["SLURM_STEP_TASKS_PER_NODE"])[int(variables["SLURM_NODEID"])],
        address=variables.get("MASTER_ADDR") or first_host(variables["SLURM_STEP_NODELIST"]),
        port=int(variables.get("MASTER_PORT") or port),
    )


def _is_in_a_slurm_shell() -> bool:
    """Whether the command was typed into `srun -n 4 --pty bash`, whose other tasks do not run it."""
    variables = os.environ
    if "SLURM_PTY_PORT" not in variables and variables.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        return False

    import psutil

    # The tasks of an srun in that shell inherit both variables. But those were given something to run.
    try:
        _, *arguments = psutil.Process(int(variables["SLURM_TASK_PID"])).cmdline()
    except (KeyError, ValueError, psutil.Error):
        return variables["SLURM_PROCID"] == "0"
    return all(argument.startswith("-") for argument in arguments)


def kubeflow_placement() -> Placement | None:
    """Kubeflow gives torchrun's variables to a whole pod. `size` counts pods, and `local_size` the ranks of each."""
    variables = os.environ
    if "LOCAL_RANK" in variables or not is_in_kubernetes() or not (pod := torchrun_placement()):
        return None
    # Given `nprocPerNode`, the operator multiplies WORLD_SIZE by it.
    pods = int(count) if (count := variables.get("PET_NNODES", "")).isdecimal() else pod.size
    return replace(pod, size=pods, local_size=max(1, pod.size // pods))


def is_in_kubernetes() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],login` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def tasks_on_each_host(counts: str) -> list[int]:
    """`4(x2),3` gives `[4, 4, 3]`."""
    return [int(tasks) for tasks, hosts in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(hosts or 1))]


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
    """Elastic's own `ProcessFailure` has only text and whole seconds, which is too coarse to find the first cause."""

    message: str
    kind: int = Kind.FAULT
    error_class: str = RunFailedError.__name__
    exit_status: int = RunFailedError.exit_status
    traceback: str = ""
    # The settings to change for another try, which may be none. None where that would fail in the same way.
    retry_with: dict[str, int] | None = None
    time: float = field(default_factory=time.time)

    def error(self) -> TuneforkError:
        error: TuneforkError = getattr(errors, self.error_class)(self.message)
        error.exit_status = self.exit_status
        return error


# From a failure and rank 0's note to what every host's ranks are told, as JSON. It raises to end the job instead.
Restart = Callable[[Failure, dict[str, Any]], dict[str, Any]]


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
        retry_with = error.settings if isinstance(error, RankOutOfMemoryError) else None
        return Failure(str(error), kind, known.__name__, error.exit_status, retry_with=retry_with)
    has_lost_peer = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
    return Failure(
        f"Rank {rank} failed with {type(error).__name__}: {first_line(error)}",
        Kind.LOST_PEER if has_lost_peer else Kind.FAULT,
        traceback="".join(traceback.format_exception(error)).rstrip(),
        retry_with={} if has_lost_peer else None,
    )


def from_exit(status: int, rank: int) -> Failure:
    """For a rank that left no report."""
    if status >= 0:
        return Failure(f"Rank {rank} exited with status {status} before it had finished.", retry_with={})
    name = {member.value: member.name for member in signal.Signals}.get(-status, f"signal {-status}")
    hint = " The system does that when the host runs out of memory." if name == "SIGKILL" else ""
    was_asked = name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGQUIT")
    return Failure(f"Rank {rank} was killed by {name}.{hint}", retry_with=None if was_asked else {})


_PR_SET_PDEATHSIG = 1
# The agent's folder, in a worker.
_folder: Path | None = None


def prepare(folder: Path, call: Callable[[], Any], mask: dict[str, str]) -> tuple[str, ...]:
    """Python's arguments for a worker of this process."""
    (folder / "call").write_bytes(pickle.dumps((call, mask)))
    return "-P", "-u", "-c", f"from {__name__} import main; main()", str(folder), str(os.getpid())


def read_report(folder: Path, rank: int) -> dict[str, Any]:
    """Empty until the worker can take a signal. In the end it holds a "result" or a "failure"."""
    path = folder / f"report-{rank}"
    return pickle.loads(path.read_bytes()) if path.exists() else {}


def leave_note(**facts: Any) -> None:
    """For rank 0: what a restart must know, even if this process is killed. Without an agent it does nothing."""
    if _folder:
        with atomic_write(_folder / "note") as partial:
            partial.write_bytes(pickle.dumps(read_note(_folder) | facts))


def read_note(folder: Path) -> dict[str, Any]:
    path = folder / "note"
    return pickle.loads(path.read_bytes()) if path.exists() else {}


def main() -> None:
    global _folder
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    _folder = folder
    _die_with(agent=int(sys.argv[2]))
    try:
        _write_report(folder, rank, started=True)
        with silent_unless_first(rank):
            call, mask = pickle.loads((folder / "call").read_bytes())
            if mask:
                _check_confinement(mask)
            _write_report(folder, rank, result=call())
    except BaseException as error:  # noqa: BLE001 - the agent raises it
        # Reported while our connections are still open, so that it precedes the errors of the ranks that lose them.
        _write_report(folder, rank, failure=from_error(error, rank))
        _exit_now()


@contextmanager
def silent_unless_first(rank: int) -> Iterator[None]:
    """Elastic's filter of ranks would hide a crash too. This silence ends before an error leaves the block."""
    if rank == 0:
        yield
        return
    before = terminal.stdout.quiet, terminal.stderr.quiet, logging.root.manager.disable
    terminal.stdout.quiet = terminal.stderr.quiet = True
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), variables_set({"HF_HUB_DISABLE_PROGRESS_BARS": "1"}):
            yield
    finally:
        terminal.stdout.quiet, terminal.stderr.quiet, disabled = before
        logging.disable(disabled)


@contextmanager
def variables_set(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _die_with(agent: int) -> None:
    """Elastic leaves a program running when its agent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == agent:
            time.sleep(0.2)
        os._exit(1)

    # For other systems, and for an agent that died before the call above.
    threading.Thread(target=watch, daemon=True).start()


def _check_confinement(mask: dict[str, str]) -> None:
    """An unknown plug-in may ignore its mask, and the job would then use devices that others hold."""
    from tunefork._devices import find_accelerators

    seen, reserved = len(find_accelerators()), int(os.environ["LOCAL_WORLD_SIZE"])
    if seen != reserved:
        variables = " ".join(f"{name}={value}" for name, value in mask.items())
        raise RefusedError(
            f"With {variables}, a rank sees {seen} devices instead of {reserved}. "
            "Set your vendor's own mask, and ask for all the devices that it leaves."
        )


def _write_report(folder: Path, rank: int, **report: Any) -> None:
    with atomic_write(folder / f"report-{rank}") as partial:
        partial.write_bytes(pickle.dumps(report))


def _exit_now() -> NoReturn:
    # An orderly exit can hang or abort in a process group whose peers are gone.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)
