"""Sharing a host's devices between jobs. A reservation is a file lock, which the system frees when its holder dies."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import BaseFileLock, FileLock, Timeout

from tunefork._core.errors import RefusedError

if TYPE_CHECKING:
    from tunefork._devices.masks import Mask

_TURN_SECONDS = 30


@dataclass(frozen=True)
class Reservation:
    indices: list[int]
    """The devices as this process numbers them. A child's device `i` is `indices[i]`."""
    environment: dict[str, str]
    """The variables that confine a child to them."""


def visibility_mask(indices: Sequence[int], device: str = "auto") -> dict[str, str]:
    """The environment variables that confine a child process to these devices, counted within any inherited mask."""
    mask, visible = _visible_devices(device)
    _check_indices(indices, visible, mask.device.type)
    return mask.environment(indices)


@contextmanager
def reserve_devices(
    count: int | None = None, devices: Sequence[int] | None = None, device: str = "auto"
) -> Iterator[Reservation]:
    """Hold `count` free devices (one by default), or exactly `devices`, against other jobs on this host.

    Raises `RefusedError` if there are not so many, or not so many free.
    """
    mask, visible = _visible_devices(device)
    kind = mask.device.type
    if devices is not None:
        _check_indices(devices, visible, kind)
        if count not in (None, len(devices)):
            raise RefusedError(f"The count is {count}, and {len(devices)} devices are named. Give one of the two.")
        count = len(devices)
    count = 1 if count is None else count
    if not 1 <= count <= visible:
        raise RefusedError(f"Asked for {count} {kind} devices, and this host shows {visible}. Ask for 1 to {visible}.")
    candidates = list(range(visible) if devices is None else devices)
    with ExitStack() as held:
        taken = _take_free(mask, candidates, count, held)
        if len(taken) < count:
            busy = ",".join(str(index) for index in candidates if index not in taken)
            raise RefusedError(
                f"Asked for {count} {kind} devices, with {len(taken)} of {len(candidates)} free: "
                f"other jobs hold {busy}. Wait for them to end, or ask for fewer or other devices."
            )
        yield Reservation(mask.order(taken), mask.environment(taken))


def _visible_devices(request: str) -> tuple["Mask", int]:
    from tunefork._devices import Cpu, choose_device, find_accelerators
    from tunefork._devices.masks import mask_for

    if ":" in request:
        raise RefusedError(f"{request} is one device. To choose among several, name only their type.")
    device = choose_device(request).value
    if isinstance(device, Cpu):
        raise RefusedError("Only accelerators can be chosen by number, and this is the CPU. Use --nproc there.")
    return mask_for(device, os.environ), len(find_accelerators())


def _check_indices(indices: Sequence[int], visible: int, kind: str) -> None:
    if not 0 < len(indices) == len(set(indices)):
        raise RefusedError(f"Name at least one device, and each once; got {list(indices)}.")
    for index in indices:
        if not 0 <= index < visible:
            raise RefusedError(
                f"There is no {kind} device {index}: this host shows {visible}, numbered from 0 within any mask."
            )


def _take_free(mask: "Mask", candidates: Sequence[int], count: int, held: ExitStack) -> list[int]:
    """`count` of the candidates, kept in `held`. If fewer are free, it says which and keeps none."""
    taken: list[int] = []
    try:
        # One job chooses at a time, or two could each get half of what they need.
        with _lock("choosing").acquire(timeout=_TURN_SECONDS), ExitStack() as locks:
            for index in candidates:
                with suppress(Timeout):
                    locks.enter_context(_lock(f"{mask.device.type}-{mask.physical_name(index)}").acquire(timeout=0))
                    taken.append(index)
                if len(taken) == count:
                    held.push(locks.pop_all())
                    break
    except Timeout:
        raise RefusedError(f"Another job has been choosing devices for {_TURN_SECONDS} s. Is it suspended?") from None
    except OSError as error:
        raise RefusedError(
            f"Devices cannot be reserved: {error}. Set TUNEFORK_LOCKS to a local folder that all users can write."
        ) from error
    return taken


def _lock(name: str) -> BaseFileLock:
    return FileLock(_lock_folder() / (re.sub(r"[^\w.-]", "_", name) + ".lock"), mode=0o666, thread_local=False)


def _lock_folder() -> Path:
    # Not TMPDIR, which often differs between users and between a scheduler's jobs.
    shared = Path("/tmp" if os.name == "posix" else tempfile.gettempdir()) / "tunefork-devices"
    folder = Path(os.environ.get("TUNEFORK_LOCKS") or shared).expanduser()
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        # No sticky bit: with it, Linux can refuse to open a lock that another user made.
        folder.chmod(0o777)
    return folder
