"""FSDP over the job's `Mesh`: each rank keeps a part of every weight, and a layer is gathered while it runs."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunefork._core.errors import RefusedError
from tunefork._core.private_api import placements_on_mesh, reset_fsdp
from tunefork._devices import Device, stop_keeping_large_blocks
from tunefork._distributed.groups import RankGroup
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.parallel import Parallel, Part, T
from tunefork._distributed.ranks import Ranks

_SMALLEST_FILE = 2**25

# Puts a module's weights on the device. It gives those of which this rank has only its own experts, of the group's.
Materialise = Callable[[nn.Module, RankGroup], Sequence[nn.Parameter]]


class Fsdp(Parallel):
    in_lockstep = True

    def __init__(
        self,
        policy: nn.Module,
        ranks: Ranks,
        mesh: Mesh,
        device: Device,
        layers: Sequence[nn.Module],
        materialise: Materialise,
        offload: bool,
        dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        """Each layer is sharded before the next is materialised."""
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
        assert mesh.shards
        self.mesh, self._device = mesh, device
        self._layers: Sequence[Any] = layers
        self.is_first_replica = ranks.rank < mesh.shards

        def grid(**sizes: int) -> Any:
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        replicas = {"replicate": mesh.replicas} if mesh.replicas > 1 else {}
        self._grid = grid(**replicas, shard=mesh.shards)
        self.context = self._experts = RankGroup()
        if mesh.context > 1:
            self.context = RankGroup.along(grid(data=mesh.data_ranks, context=mesh.context), "context")
        # The ranks that have the same experts shard those among themselves.
        self._experts_grid = self._place_experts = None
        if mesh.experts > 1:
            with_experts = grid(**replicas, shard=mesh.shards // mesh.experts, experts=mesh.experts)
            self._experts = RankGroup.along(with_experts, "experts")
            self._experts_grid = with_experts[(*replicas, "shard")]
            if not (place := placements_on_mesh(self._experts_grid)):
                raise RefusedError(f"--expert-parallel needs a later torch than {torch.__version__}, such as 2.13.")
            self._place_experts = place

        for module in (*layers, policy):
            of_experts = set(map(id, materialise(module, self._experts)))
            sharded = fully_shard(
                module,
                mesh=self._grid,
                reshard_after_forward=True,
                shard_placement_fn=partial(self._placement, of_experts),
                mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy() if offload else OffloadPolicy(),
            )
            # Together they give a plain sum. Neither reaches the modules inside.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self._root: Any = sharded
        weights = (weight for layer in layers for weight in layer.parameters())
        self.gathered_bytes = sum(
            each.numel() * (dtype if dtype and each.is_floating_point() else each.dtype).itemsize for each in weights
        )
        # A small part of a rank's own shards, so that saving does not set its peak.
        trained = (self.part_of(weight).whole_shape for weight in policy.parameters() if weight.requires_grad)
        self.file_size = min(self.file_size, max(_SMALLEST_FILE, sum(map(math.prod, trained)) // mesh.shards))
        register_fsdp_forward_method(policy, "run_as_root")
        # Ranks whose tokens reach different experts must still exchange the same gradients.
        if hasattr(self._root, "set_reduce_scatter_unused_params"):
            self._root.set_reduce_scatter_unused_params(True)

    def _placement(self, of_experts: Collection[int], weight: Tensor) -> Any:
        """FSDP pads the first dimension to the number of ranks, which would multiply a stack of fewer experts."""
        from torch.distributed.tensor import Shard

        is_of_own_experts = id(weight) in of_experts
        shards = self._grid.shape[-1] // (self._experts.size if is_of_own_experts else 1)
        even = (index for index, size in enumerate(weight.shape) if weight.ndim == 3 and size % shards == 0)
        placement = Shard(next(even, 0))
        return self._place_experts(placement) if is_of_own_experts and self._place_experts else placement

    def micro_batch_count(self, own: int, most: int) -> int:
        return most

    @contextmanager
    def gradient_sync(self, is_last: bool) -> Iterator[None]:
        """Shards exchange gradients in every micro-batch, and replicas only in the last."""
        if self.mesh.replicas > 1:
            self._root.set_requires_all_reduce(is_last)
        yield

    def with_root_gathered(self, work: Callable[[], T]) -> T:
        results: list[T] = []
        # FSDP would search the result for tensors, and rebuild it.
        self._root.run_as_root(lambda: results.append(work()))
        return results[0]

    @contextmanager
    def layers_gathered(self) -> Iterator[None]:
        try:
            for layer in self._layers:
                layer.set_reshard_after_forward(False, recurse=False)
                layer.unshard()
            yield
        finally:
            for layer in self._layers:
                layer.set_reshard_after_forward(True, recurse=False)
                layer.reshard()

    def keep_root_gathered(self) -> None:
        """For a frozen model whose head is read after its forward."""
        self._root.set_reshard_after_forward(False, recurse=False)
        self._root.unshard()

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
        experts = self._experts_of(weight)
        return experts.join(spread.full_tensor(), experts.size * len(weight)).cpu()

    def part_of(self, weight: Any) -> Part:
        shape, grid, experts = list(weight.shape), weight.device_mesh, self._experts_of(weight)
        starts, sizes, dimension = [0] * len(shape), weight.to_local().shape, weight.placements[-1].dim
        starts[dimension] = min(shape[dimension], grid.get_local_rank("shard") * -(-shape[dimension] // grid.shape[-1]))
        starts[0] += experts.index * shape[0]
        shape[0] *= experts.size
        return Part(tuple(shape), tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True)))

    def _experts_of(self, weight: Any) -> RankGroup:
        """The ranks that hold other experts of this weight."""
        return self._experts if weight.device_mesh == self._experts_grid else RankGroup()
