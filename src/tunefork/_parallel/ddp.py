"""Every rank holds the whole model."""

from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tunefork._parallel.base import Parallel
from tunefork._ranks import Ranks


class Ddp(Parallel):
    def __init__(self, policy: nn.Module, ranks: Ranks, reduce_dtype: torch.dtype) -> None:
        super().__init__(policy, ranks)
        # Ranks make different numbers of passes, so a pass must hold no collective of its own.
        is_renamed = "forward_sync_buffers" in signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        self.forward = self._ddp = DistributedDataParallel(
            policy, find_unused_parameters=True, gradient_as_bucket_view=True, **no_buffer_sync
        )
        self._ddp.register_comm_hook(reduce_dtype, _sum_bucket)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self._ddp.no_sync()


def _sum_bucket(dtype: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """In place of DDP's average: the loop has already divided by the whole step's count."""
    gradients = bucket.buffer()
    sent = gradients.to(dtype)
    return dist.all_reduce(sent, async_op=True).get_future().then(lambda _: gradients.copy_(sent))
