"""What the loop asks of a kind of parallelism, with the answers for one process and DDP."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tunefork._distributed.mesh import Mesh
from tunefork._distributed.ranks import Ranks

T = TypeVar("T")


class Part(NamedTuple):
    """Where a rank's part of a weight lies in the whole weight."""

    whole_shape: tuple[int, ...]
    slices: tuple[slice, ...]


class Parallel:
    """After a step's last micro-batch, each rank holds its part of the gradients' sum over all ranks."""

    # Whether every rank must call the model's layers equally often.
    in_lockstep = False
    # What `layers_gathered` takes.
    gathered_bytes = 0
    # Rank 0 gathers and writes this many bytes of a checkpoint or a model at a time.
    file_size = 2 * 10**9

    def __init__(self, policy: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.mesh = Mesh(ranks.size)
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

    def layers_gathered(self) -> AbstractContextManager[Any]:
        """Surrounds many passes without gradients, for which the layers are gathered once."""
        return nullcontext()

    def recover(self) -> None:
        """Forget a pass that an error cut short."""

    def full_tensor(self, weight: Tensor, part: Tensor) -> Tensor:
        """On the host, the tensor of which `part`, laid out as `weight` is, is this rank's. All ranks call it."""
        return part.cpu()

    def part_of(self, weight: Tensor) -> Part:
        """The ranks for which `is_first_replica` holds have each value of the weight once between them."""
        return Part(tuple(weight.shape), tuple(slice(0, size) for size in weight.shape))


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
