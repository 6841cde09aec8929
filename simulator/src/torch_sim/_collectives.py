"""The device's collective backend: gloo, handed the device's memory as host tensors."""

from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import ProcessGroup, ProcessGroupGloo, Store, Work
from torch.utils._pytree import tree_map_only

from torch_sim._overrides import Kernel, override
from torch_sim._settings import NAME

# Where one has a result, it is the first argument.
_COLLECTIVES = (
    "allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "gather_", "scatter_", "recv_", "send",
    "allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "alltoall_base_",
    "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
)  # fmt: skip

_library = torch.library.Library("c10d", "IMPL")


def register() -> None:
    distributed.Backend.register_backend("hccl" if NAME == "npu" else "simccl", _create_backend, devices=[NAME])
    for collective in _COLLECTIVES:
        override(_library, collective, partial(_run_on_host, getattr(torch.ops.c10d, collective)))


def _create_backend(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroupGloo:
    return ProcessGroupGloo(store, rank, size, timeout)


def _host_group(argument: Any) -> Any:
    """A group that takes host tensors to the same gloo backend. Other arguments pass as they are."""
    if argument._type().name() != "ProcessGroup":
        return argument
    group = ProcessGroup.unbox(argument)
    twin = ProcessGroup(group.rank(), group.size())  # type: ignore[call-arg]
    twin._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, group._get_backend(torch.device(NAME)))
    return twin.boxed()


def _run_on_host(collective: Kernel, _replaced: Kernel, written: Any, *rest: Any) -> Any:
    # Not through the replaced kernel, which keeps the GIL while it waits for gloo's queue. gloo's threads hold that
    # queue while they free tensors, for which they need the GIL.
    on_host = tree_map_only(Tensor, torch.ops.torch_sim.host_view, (written, *rest))
    result = collective(*tree_map_only(torch.ScriptObject, _host_group, on_host))
    Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    # gloo's own future holds the host's tensors, which a DDP hook would then be given.
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([written] if isinstance(written, Tensor) else written)
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    return (written, work) if isinstance(result, tuple) else work
