"""One host's part of a job that we launch: its devices, its ranks' environment, and its outcome."""

import os
from contextlib import ExitStack
from typing import Any

import psutil
import torch

from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say
from tunefork._devices import Capability, Cpu, Device, choose_device
from tunefork._devices.masks import interface_variables
from tunefork._distributed.launch.placement import Placement
from tunefork._distributed.launch.reservations import reserve_devices


def run_job(entry: str, request: dict[str, Any], settings: LaunchSettings, kind: str, time_limit: float | None) -> Any:
    device = choose_device(kind).value
    count = len(settings.devices) if settings.devices else settings.nproc or 1
    if count * settings.nodes > 1 and (reason := device.lacks(Capability.COLLECTIVES)):
        raise RefusedError(f"{device} cannot run several ranks: {reason}. Use one process.")
    if os.name != "posix":
        raise RefusedError("--nproc, --devices and --nodes need Linux or macOS. Start the ranks with torchrun.")

    # Late: a build of torch without collectives cannot import these.
    from tunefork._distributed.launch.processes import start_ranks
    from tunefork._distributed.launch.rendezvous import meet
    from tunefork._distributed.launch.supervisor import noting_signals, supervise

    with ExitStack() as stack:
        mask: dict[str, str] = {}
        if settings.devices or not isinstance(device, Cpu):
            mask = stack.enter_context(reserve_devices(count, settings.devices, kind)).environment
        meeting = stack.enter_context(meet(settings, count, entry))
        shared = _defaults(device, count, meeting.own_address, settings.nodes == 1) | mask
        # The ranks join the launcher's store instead of opening one.
        shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        environments = {}
        for local_rank, rank in enumerate(range(meeting.first_rank, meeting.first_rank + count)):
            placement = Placement(rank, meeting.size, local_rank, count, meeting.store_address, meeting.store_port)
            environments[rank] = shared | placement.environment()
        signals = stack.enter_context(noting_signals())
        ranks = stack.enter_context(start_ranks({"entry": entry, "request": request, "mask": mask}, environments))
        failure = supervise(ranks, meeting.others, signals, time_limit)
        if failure is None:
            return ranks.first_result()
    if failure.traceback:
        say(failure.traceback)
    raise failure.error()


def _defaults(device: Device, count: int, address: str, is_one_host: bool) -> dict[str, str]:
    """What the ranks get unless the user has set it."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        # Otherwise each rank warns of every lost connection and of every address without a name.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    # Left alone, gloo listens wherever the host's name points, which the other hosts may not reach.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address.partition("%")[0] == address for own in addresses):
            defaults |= dict.fromkeys(interface_variables(device, is_one_host), interface)
    return {name: value for name, value in defaults.items() if name not in os.environ}
