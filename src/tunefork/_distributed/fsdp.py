"""Each rank holds a shard of every weight, and a layer is whole only while it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tunefork._core.private_api import reset_fsdp
from tunefork._devices import Device, stop_keeping_large_blocks
from tunefork._distributed.parallel import Parallel, T
from tunefork._distributed.ranks import Ranks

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
