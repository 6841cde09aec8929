"""The device's collective backend: gloo, handed the device's memory as host tensors."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import ProcessGroupGloo, Store, Work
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
        override(_library, collective, _run_on_host)


def _create_backend(store: Store, rank: int, size: int, timeout: timedelta) -> ProcessGroupGloo:
    return ProcessGroupGloo(store, rank, size, timeout)


def _run_on_host(collective: Kernel, written: Any, *rest: Any) -> Any:
    # torch's kernel for this device finds the group's backend, and never looks at the tensors itself.
    result = collective(*tree_map_only(Tensor, torch.ops.torch_sim.host_view, (written, *rest)))
    Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    # gloo's own future holds the host's tensors, which a DDP hook would then be given.
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result([written] if isinstance(written, Tensor) else written)
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
    return (written, work) if isinstance(result, tuple) else work
