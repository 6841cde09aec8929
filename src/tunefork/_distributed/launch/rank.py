"""The program of a rank that our launcher starts. It reads its order from a folder, and leaves its report there."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write
from tunefork._distributed.launch.entry import call_entry
from tunefork._distributed.launch.failures import from_error

_PR_SET_PDEATHSIG = 1


def main(folder: Path, launcher: int) -> NoReturn:
    _die_with(launcher)
    rank = int(os.environ["RANK"])
    order = json.loads((folder / "order.json").read_text())
    try:
        (folder / f"{rank}.started").touch()
        if order["mask"]:
            _check_confinement(order["mask"])
        report = json.dumps({"result": call_entry(order["entry"], order["request"], rank)})
    except BaseException as error:  # noqa: BLE001 - the launcher raises it
        # Reported while our connections are still open, so that it precedes the errors of the ranks that lose them.
        _leave_report(folder, rank, json.dumps({"failure": asdict(from_error(error, rank))}))
        _exit_now()
    _leave_report(folder, rank, report)
    sys.exit(0)


def _die_with(launcher: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    # For other systems, and for a launcher that died before the call above.
    threading.Thread(target=watch, daemon=True).start()


def _check_confinement(mask: dict[str, Any]) -> None:
    """An unknown plug-in may ignore its mask, and the job would then use devices that others hold."""
    from tunefork._devices import find_accelerators

    seen, reserved = len(find_accelerators()), int(os.environ["LOCAL_WORLD_SIZE"])
    if seen != reserved:
        variables = " ".join(f"{name}={value}" for name, value in mask.items())
        raise RefusedError(
            f"With {variables}, a rank sees {seen} devices instead of {reserved}. "
            "Set your vendor's own mask, and ask for all the devices that it leaves."
        )


def _leave_report(folder: Path, rank: int, report: str) -> None:
    with atomic_write(folder / f"{rank}.json") as partial:
        partial.write_text(report)


def _exit_now() -> NoReturn:
    # An orderly exit can hang or abort in a process group whose peers are gone.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
