"""What the loop asks of a kind of parallelism, with the answers for one process, DDP and FSDP."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tunefork._core.private_api import reset_fsdp
from tunefork._devices import Device, stop_keeping_large_blocks
from tunefork._distributed.ranks import Ranks

T = TypeVar("T")


class Parallel:
    """After a step's last micro-batch, each rank holds its part of the gradients' sum over all ranks."""

    # Whether every rank must call the model's layers equally often.
    in_lockstep = False
    # Rank 0 gathers and writes this many bytes of a checkpoint or a model at a time.
    file_size = 2 * 10**9

    def __init__(self, policy: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.forward: Callable[..., Tensor] = policy
        # Where several ranks hold the same weights, one of them answers for their norm.
        self.is_first_replica = ranks.is_first

    def micro_batch_count(self, own: int, most: int) -> int:
        """The micro-batches to run, where this rank has work for `own` and the busiest for `most`."""
        return max(own, 1)

    def gradient_sync(self, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds one micro-batch's forward and backward pass. DDP exchanges gradients only in the last."""
        return nullcontext()

    def with_root_gathered(self, work: Callable[[], T]) -> T:
        """Do `work` without gradients on the policy's parts, with the weights outside its layers whole."""
        return work()

    def recover(self) -> None:
        """Forget a pass that an error cut short."""

    def full_tensor(self, weight: Tensor, part: Tensor) -> Tensor:
        """On the host, the tensor of which `part`, laid out as `weight` is, is this rank's. All ranks call it."""
        return part.cpu()

    def shard_of(self, whole: Tensor) -> Tensor:
        return whole


class Ddp(Parallel):
    """Every rank holds the whole model."""

    def __init__(self, policy: nn.Module, ranks: Ranks, reduce_dtype: torch.dtype) -> None:
        super().__init__(policy, ranks)
        # Ranks run different numbers of micro-batches, so a forward pass must hold no collective of its own.
        is_renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        self.forward = self._ddp = DistributedDataParallel(
            policy, find_unused_parameters=True, gradient_as_bucket_view=True, **no_buffer_sync
        )
        self._ddp.register_comm_hook(reduce_dtype, _sum_bucket)

    def gradient_sync(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self._ddp.no_sync()


def _sum_bucket(dtype: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """In place of DDP's average: the loop has already divided by the whole step's count."""
    gradients = bucket.buffer()
    sent = gradients.to(dtype)
    return dist.all_reduce(sent, async_op=True).get_future().then(lambda _: gradients.copy_(sent))


_SMALLEST_FILE = 2**25


class Fsdp(Parallel):
    in_lockstep = True

    def __init__(
        self,
        policy: nn.Module,
        ranks: Ranks,
        device: Device,
        layers: Sequence[nn.Module],
        materialise: Callable[[nn.Module], None],
        shard_size: int,
        offload: bool,
        dtype: torch.dtype,
        reduce_dtype: torch.dtype,
    ) -> None:
        """`materialise` puts a module's weights on the device. Each layer is sharded before the next is there."""
        # Late: these take a second to import, and a build without torch.distributed lacks them.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import (
            CPUOffloadPolicy,
            MixedPrecisionPolicy,
            OffloadPolicy,
            fully_shard,
            register_fsdp_forward_method,
        )

        super().__init__(policy, ranks)
        stop_keeping_large_blocks()  # On a CPU, the gathered layers would add up to the whole model on every rank.
        self._device, self._shard_size = device, shard_size
        self.is_first_replica = ranks.rank < shard_size
        if shard_size == ranks.size:
            mesh = init_device_mesh(device.type, (shard_size,))
        else:
            shape = ranks.size // shard_size, shard_size
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
        for module in (*layers, policy):
            materialise(module)
            sharded = fully_shard(
                module,
                mesh=mesh,
                reshard_after_forward=True,
                mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
            )
            # Together they give a plain sum. Neither reaches the modules inside.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self._root: Any = sharded
        # A small part of a rank's own shards, so that saving does not set its peak.
        trained_bytes = sum(4 * weight.numel() for weight in policy.parameters() if weight.requires_grad)
        self.file_size = min(self.file_size, max(_SMALLEST_FILE, trained_bytes // shard_size // 4))
        register_fsdp_forward_method(policy, "run_as_root")
        # Ranks whose tokens reach different experts must still exchange the same gradients.
        if hasattr(self._root, "set_reduce_scatter_unused_params"):
            self._root.set_reduce_scatter_unused_params(True)

    def micro_batch_count(self, own: int, most: int) -> int:
        return most

    def with_root_gathered(self, work: Callable[[], T]) -> T:
        results: list[T] = []
        # FSDP would search the result for tensors, and rebuild it.
        self._root.run_as_root(lambda: results.append(work()))
        return results[0]

    def recover(self) -> None:
        self._device.synchronize()
        reset_fsdp(self._root)
        for module in self._root.modules():
            if hasattr(module, "unshard"):
                # The gathered weights have gradients of their own, which the next pass would add to.
                module.unshard()
                for weight in module.parameters():
                    weight.grad = None
                module.reshard()

    def full_tensor(self, weight: Any, part: Tensor) -> Tensor:
        spread = type(weight).from_local(
            part.to(self._device.torch),
            weight.device_mesh,
            weight.placements,
            shape=weight.shape,
            stride=weight.stride(),
        )
        return spread.full_tensor().cpu()

    def shard_of(self, whole: Tensor) -> Tensor:
        chunks, index = whole.chunk(self._shard_size), self.ranks.rank % self._shard_size
        return chunks[index] if index < len(chunks) else whole[:0]
