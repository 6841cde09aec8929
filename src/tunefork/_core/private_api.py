"""Every use of a private name of torch, transformers or peft, so that an upgrade breaks things in one place.

`tests/core/test_private_api.py` tests each, and ruff refuses a private attribute anywhere else. The one exception
is vendor code, and so is in `_devices/cpu.py`: oneDNN's linear operator.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map"]

# The operators behind `Tensor.item`, and behind the products of a mixture of experts.
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
GROUPED_MM = torch.ops.aten._grouped_mm.default


def scale_in_place(tensors: Sequence[Tensor], factor: float) -> None:
    """In one kernel launch, where the device has one."""
    torch._foreach_mul_(list(tensors), factor)


def base_of_view(tensor: Tensor) -> Tensor | None:
    return tensor._base


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def attention_implementation(model: Any) -> str:
    return model.config._attn_implementation


def set_attention_implementation(model: Any, name: str) -> None:
    """The public `set_attn_implementation` reads the model's source file on every call."""
    model.config._attn_implementation = name


def has_pluggable_attention(model: Any) -> bool:
    """Whether its attention goes through `AttentionInterface`, with the keywords that the model was given."""
    return model._supports_attention_backend


@contextmanager
def peft_without_bitsandbytes() -> Iterator[None]:
    """peft imports it for every LoRA, which takes seconds, prints warnings and may ask the hub for a kernel."""
    from peft.tuners.lora import model  # Late: the doctor's probes do without peft.

    before = {name: getattr(model, name) for name in ("is_bnb_available", "is_bnb_4bit_available")}
    vars(model).update(dict.fromkeys(before, lambda: False))
    try:
        yield
    finally:
        vars(model).update(before)


def clear_merge_cache(layer: Any) -> None:
    """Drop the norms that a merged DoRA layer keeps for an unmerge."""
    layer._caches.clear()


def grouped_mm(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """torch's grouped product, or transformers' loop on a device that lacks it."""
    from transformers.integrations.moe import _grouped_mm

    return _grouped_mm(rows, stack, ends)


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """The gated activation of a family's experts, with its own layout and clamps."""
    return experts._apply_gate(gate_and_up)


def skip_initialisation(weight: Tensor) -> None:
    """`from_pretrained` would draw values for a weight that it has not read, and fails on a packed one."""
    weight._is_hf_initialized = True  # type: ignore[attr-defined]


def set_allocator(settings: str) -> None:
    """The environment variable for these may have been read already."""
    torch._C._accelerator_setAllocatorSettings(settings)


def softmax_backward(grad: Tensor, probabilities: Tensor) -> Tensor:
    """Over the last dimension, in one pass."""
    return torch._softmax_backward_data(grad, probabilities, -1, probabilities.dtype)


def mark_rows_dynamic(tensor: Tensor) -> None:
    """So that `torch.compile` builds one kernel for any number of rows, with the other sizes fixed."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def fused_adamw(state: Sequence[list[Tensor]], update: int, grad_factor: float, **options: Any) -> None:
    """One kernel for the weights, gradients and two moments in `state`. Updates count from 1.

    The public function would first add 1 to a counter for each weight, and scaling the gradients would take a pass.
    """
    count, divisor = (torch.full((), float(each), device=state[0][0].device) for each in (update, 1 / grad_factor))
    counts, grad_scale = [count] * len(state[0]), None if grad_factor == 1 else divisor
    torch._fused_adamw_(*state, [], counts, grad_scale=grad_scale, **options)  # type: ignore[call-overload]


def placements_on_mesh(mesh: Any) -> Callable[[Any], Any] | None:
    """What `shard_placement_fn` returns for a weight on a mesh of its own. None where torch is too old for that."""
    from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_init

    if not hasattr(_fsdp_common, "ShardPlacementResult"):
        return None
    info: Any = _fsdp_init._get_mesh_info(mesh)
    return lambda placement: _fsdp_common.ShardPlacementResult(placement, info)


@contextmanager
def fake_ranks(size: int) -> Iterator[None]:
    """This process is rank 0 of `size`, and its collectives send nothing. Any real groups are set aside meanwhile."""
    import torch.distributed._tools.fake_collectives  # noqa: F401 (it registers the collectives for fake tensors)
    from torch.distributed import distributed_c10d as c10d
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    world, hook = c10d._world, sys.excepthook
    real, groups = world.default_pg, set(world.pg_map)
    # Groups are named by a count, which must stay the same on all real ranks.
    before = {name: getattr(c10d, name) for name in ("_group_count", "_backend", "_default_pg_init_method")}
    # DTensor remembers meshes, and takes a fake one for a real one of the same shape.
    _clear_sharding_prop_cache()
    c10d._update_default_pg(None)
    try:
        c10d.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        yield
    finally:
        c10d._update_default_pg(real)
        for group in set(world.pg_map) - groups:
            c10d.destroy_process_group(group)
        vars(c10d).update(before)
        sys.excepthook = hook
        _clear_sharding_prop_cache()


def group_size_among(arguments: Sequence[Any]) -> int:
    """Of the process group that a collective's operator was given."""
    boxed = next(each for each in arguments if isinstance(each, torch.ScriptObject))
    return torch.distributed.ProcessGroup.unbox(boxed).size()


def reset_fsdp(root: Any) -> None:
    """Forget a pass that an error cut short. The device must be idle. torch has this as a method from 2.13 on."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    own = root._get_fsdp_state()
    idle, shared, collectives = type(own._training_state).IDLE, own._state_ctx, own._comm_ctx
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    collectives.all_gather_state = collectives.reduce_scatter_state = None
    getattr(collectives, "reduce_scatter_states", []).clear()
    collectives.post_forward_order = []
    for state in shared.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
            group._training_state, group._partial_reduce_output = idle, None
            group.finalize_backward()
            group._to_sharded()
