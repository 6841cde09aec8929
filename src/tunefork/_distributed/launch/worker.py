"""A rank's own process. One that our agent starts reads its call from a folder, and leaves its report there."""

import ctypes
import logging
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tunefork._core import terminal
from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write
from tunefork._distributed.launch.failures import from_error

_PR_SET_PDEATHSIG = 1


def prepare(folder: Path, call: Callable[[], Any], mask: dict[str, str]) -> tuple[str, ...]:
    """Python's arguments for a worker of this process."""
    (folder / "call").write_bytes(pickle.dumps((call, mask)))
    return "-P", "-u", "-c", f"from {__name__} import main; main()", str(folder), str(os.getpid())


def read_report(folder: Path, rank: int) -> dict[str, Any]:
    """Empty until the worker can take a signal. In the end it holds a "result" or a "failure"."""
    path = folder / f"report-{rank}"
    return pickle.loads(path.read_bytes()) if path.exists() else {}


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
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
