"""The processes of one job, and how they talk. Reductions are sums and maxima: some backends get averages wrong."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tunefork._config.settings import Settings, ToolSettings
from tunefork._core.errors import RefusedError
from tunefork._devices import Capability, Device
from tunefork._distributed.interfaces import own_address_towards, pinned_to
from tunefork._distributed.launch.worker import variables_set

T = TypeVar("T")

# The others wait this long for rank 0 to read a model or to write a checkpoint.
_PATIENCE = timedelta(hours=2)
# A host may have to call the tools of its episodes one after another, and each call may take its whole time-out.
_SLOW_CALLS_IN_A_ROW = 1024


@dataclass(frozen=True)
class Ranks:
    """By default, one process alone."""

    rank: int = 0
    size: int = 1
    # Those on this host.
    local_size: int = 1
    # A gloo group, for host values: a device's backend may take neither CPU tensors nor every dtype.
    hosts: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @cached_property
    def first_on_hosts(self) -> list[int]:
        """Each host's first rank. All ranks must first ask for it together."""
        return [rank for rank, local in enumerate(self.all_gather_object(local_rank())) if not (rank and local)]

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """In place, on the device."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor, sender: int = 0) -> Tensor:
        """The sender's values; in place, on the device."""
        if self.size > 1:
            dist.broadcast(tensor, src=sender)
        return tensor

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.hosts)
        return tensor.tolist()

    def barrier(self) -> None:
        """On the host, where a wait may take longer than in the device's next collective."""
        self.all_reduce_max([0])

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.hosts)
        return values

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.hosts)
        return values[0]

    def any_reason(self, reason: str | None) -> str | None:
        """What one rank cannot do, none does: all must make the same passes."""
        return next(filter(None, self.all_gather_object(reason)), None)


ALONE = Ranks()


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of a weight or a gradient, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def strided_sample(tensor: Tensor, size: int) -> Tensor:
    """About `size` values, spread over this rank's part. The stride is odd, so that it does not keep to a column."""
    part = local_part(tensor)
    return part.flatten()[:: part.numel() // size | 1]


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int | None:
    """This process's number on its host, if it is one of several ranks."""
    return int(os.environ.get("LOCAL_RANK", 0)) if world_size() > 1 else None


def _store_for_one() -> Any:
    # Windows has no `HashStore`.
    return dist.HashStore() if hasattr(dist, "HashStore") else dist.TCPStore("127.0.0.1", 0, 1, True, use_libuv=False)


def patience_under(settings: Settings) -> timedelta:
    """How long a rank waits on the host for the others."""
    call = settings.tool_timeout if isinstance(settings, ToolSettings) and settings.tool_functions else 0
    server = getattr(settings, "sampler_timeout", 0) if getattr(settings, "sampler", None) else 0
    reward = getattr(settings, "reward_timeout", None) or 0
    return _PATIENCE + timedelta(seconds=_SLOW_CALLS_IN_A_ROW * call + server + reward)


def _interface(device: Device) -> dict[str, str]:
    """For gloo under torchrun or srun. Our own launcher has set it already."""
    if world_size() == 1 or not (first_host := os.environ.get("MASTER_ADDR")):
        return {}
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
    return pinned_to("127.0.0.1" if is_one_host else own_address_towards(first_host), device, is_one_host=False)


@contextmanager
def join_ranks(device: Device, even_alone: bool = False, patience: timedelta = _PATIENCE) -> Iterator[Ranks]:
    """Meet the ranks that torchrun's variables describe. `even_alone` makes a process group of one, as FSDP needs."""
    size = world_size()
    if size == 1 and not even_alone:
        yield ALONE
        return
    if reason := device.lacks(Capability.COLLECTIVES):
        raise RefusedError(f"{device} cannot train on several ranks: {reason}. Use one process.")
    is_ours = not dist.is_initialized()
    # For the whole block, since a mesh makes more groups.
    with variables_set(_interface(device)):
        if is_ours:
            alone: dict[str, Any] = {"store": _store_for_one(), "rank": 0, "world_size": 1} if size == 1 else {}
            dist.init_process_group(device.collective_backend, **alone)
        hosts = dist.new_group(backend="gloo", timeout=patience)
        yield Ranks(dist.get_rank(), size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), hosts)
    # Not after an error: a backend may wait here for ranks that are stuck in another collective.
    dist.barrier(hosts)
    dist.destroy_process_group(None if is_ours else hosts)
