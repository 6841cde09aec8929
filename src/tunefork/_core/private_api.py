"""Every use of a private name of torch, transformers or peft, so that an upgrade breaks things in one place.

`tests/core/test_private_api.py` tests each, and ruff refuses a private attribute anywhere else. The one exception
is vendor code, and so is in `_devices/cpu.py`: oneDNN's linear operator.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves"]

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


def find_file(name: str, filename: str) -> Path | None:
    """One of the files of a hub model or a model folder, if it has it."""
    from transformers.utils import cached_file  # Late: the doctor's probes do without transformers.

    path = cached_file(
        name, filename, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(path) if path else None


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
