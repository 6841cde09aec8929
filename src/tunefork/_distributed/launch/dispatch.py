"""Deciding where a job's ranks come from: this process alone, another launcher, or ours."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError
from tunefork._distributed.launch.reservations import reserve_devices
from tunefork._distributed.launch.worker import (
    Placement,
    Restart,
    kubeflow_placement,
    silent_unless_first,
    slurm_placement,
    torchrun_placement,
    variables_set,
)

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    request: dict[str, Any],
    settings: LaunchSettings,
    device: str,
    time_limit: float | None = None,
    restart: Restart | None = None,
) -> T:
    """Call `function(request)` on every rank. Returns the result of this host's first.

    For ranks that are started here, the call and its result are pickled, and `time_limit` applies, in seconds. If one
    dies or runs out of memory, host 0 asks `restart`, and all start again with its answer as the keyword `restart`.
    """
    device, settings = device.strip().lower(), _with_the_schedulers_hosts(settings)
    if placement := _given_placement(settings):
        _refuse_contradictions(placement, settings, device)
        with variables_set(_on_a_visible_device(placement, device).environment()), silent_unless_first(placement.rank):
            return function(request)
    if settings.nodes == 1 and not settings.devices and not _needs_own_ranks(settings.nproc, device):
        return function(request)
    if ":" in device:
        kind, _, index = device.partition(":")
        raise RefusedError(
            f"--device {device} names one device, and --nproc, --devices and --nodes choose their own. "
            f"Pass --device {kind}, with --devices {index} if it must be that one."
        )

    from tunefork._devices import Capability, Cpu, choose_device

    chosen = choose_device(device).value
    count = len(settings.devices) if settings.devices else settings.nproc or 1
    if count * settings.nodes > 1 and (reason := chosen.lacks(Capability.COLLECTIVES)):
        raise RefusedError(f"{chosen} cannot run several ranks: {reason}. Use one process.")
    if os.name != "posix":
        raise RefusedError("--nproc, --devices and --nodes need Linux or macOS. Start the ranks with torchrun.")

    # Late: a build of torch without collectives cannot import it.
    from tunefork._distributed.launch.agent import run_agent

    needs_devices = settings.devices or not isinstance(chosen, Cpu)
    with reserve_devices(count, settings.devices, device) if needs_devices else nullcontext() as held:
        mask = held.environment if held else {}
        return run_agent(partial(function, request), settings, chosen, count, mask, time_limit, restart)


def is_first_rank(settings: LaunchSettings | None = None) -> bool:
    """Whether this process is rank 0, or alone. Given the settings, the launcher of a later host is not first."""
    settings = settings and _with_the_schedulers_hosts(settings)
    if placement := _given_placement(settings):
        return placement.rank == 0
    return settings is None or not settings.node_rank


def is_launched_outside() -> bool:
    """Whether torchrun or srun has started this process as a rank."""
    return _given_placement(None) is not None


def _given_placement(settings: LaunchSettings | None) -> Placement | None:
    # With --nodes, a scheduler that starts one process on each host only starts our launchers.
    if settings and settings.node_rank is not None and (host := _given_host()) and settings.nodes == host.size:
        return None
    return torchrun_placement() or slurm_placement()


def _given_host() -> Placement | None:
    """This host's place among the others, if Kubeflow or srun has started one process on each."""
    if torchrun_placement():
        return kubeflow_placement()
    task = slurm_placement()
    return task if task and task.local_size == 1 else None


def _with_the_schedulers_hosts(settings: LaunchSettings) -> LaunchSettings:
    """A host's one process that is asked for several ranks is their launcher."""
    if settings.nodes > 1 or not (host := _given_host()):
        return settings
    nproc = len(settings.devices) if settings.devices else settings.nproc or host.local_size
    if nproc == host.local_size == 1 and not settings.devices:
        return settings
    hosts = {"nodes": host.size, "node_rank": host.rank, "rendezvous": f"{host.address}:{host.port}"}
    return settings.model_copy(update={"nproc": nproc, **hosts})


def _needs_own_ranks(nproc: int | None, device: str) -> bool:
    # One rank on an accelerator still needs a process of its own, for the mask to apply.
    return nproc is not None and (nproc > 1 or _count_accelerators(device) > 0)


def _count_accelerators(device: str) -> int:
    if device == "cpu":
        return 0

    from tunefork._devices import find_accelerators

    return len(find_accelerators())


def _refuse_contradictions(placement: Placement, settings: LaunchSettings, device: str) -> None:
    started = f"torchrun or srun has started {placement.size} ranks, {placement.local_size} of them on this host"
    if settings.nproc not in (None, placement.local_size):
        raise RefusedError(f"--nproc is {settings.nproc}, but {started}. Leave --nproc out.")
    if settings.devices:
        raise RefusedError(f"--devices cannot apply: {started}. Leave it out, and set the vendor's mask instead.")
    if settings.nodes > 1:
        raise RefusedError(f"--nodes cannot apply: {started}. Leave out --nodes, --node-rank and --rendezvous.")
    if ":" in device and placement.size > 1:
        raise RefusedError(f"--device {device} names one device, but {started}. Name only the device's type.")


def _on_a_visible_device(placement: Placement, device: str) -> Placement:
    visible = _count_accelerators(device)
    if visible == 0 or visible >= placement.local_size:
        return placement
    if visible == 1 and not torchrun_placement():
        # As under srun's --gpus-per-task=1: each task has a device to itself, and numbers it 0.
        return replace(placement, local_rank=0)
    raise RefusedError(
        f"This host has {placement.local_size} ranks, and they see {visible} devices. Start one rank for each device."
    )
