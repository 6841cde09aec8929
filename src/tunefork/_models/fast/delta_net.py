"""Qwen3.5's linear attention, for where transformers has no kernel for it and would run its reference code."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunefork._devices import Device
from tunefork._kernels.delta_rule import CHUNK, gated_delta_rule

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def is_fusable_delta_net(module: Any, device: Device) -> bool:
    is_known = type(module).__name__ in _CLASSES and type(module).__module__.startswith("transformers.models.")
    # flash-linear-attention's kernels, which transformers takes by itself, are for accelerators.
    if not is_known or (not device.is_host and find_spec("fla")):
        return False
    return module.activation == "silu" and type(module.conv1d) is nn.Conv1d


def delta_net(mixer: Any, hidden_states: Tensor, **others: Any) -> Tensor:
    """(batch, length, hidden) in and out. Decoding has a cache or a mask, and is left to the module."""
    if any(others.get(name) is not None for name in ("cache", "cache_params", "attention_mask", "cu_seq_lens_q")):
        return type(mixer).forward(mixer, hidden_states, **others)
    length, heads = hidden_states.shape[1], mixer.num_v_heads

    def padded(x: Tensor, before: int = 0) -> Tensor:
        return functional.pad(x, (0, 0, before, -length % CHUNK))

    # As an image one row high with its channels last, the convolution needs no transposed copy.
    image = padded(mixer.in_proj_qkv(hidden_states), mixer.conv_kernel_size - 1)[:, None].permute(0, 3, 1, 2)
    mixed = functional.conv2d(image, mixer.conv1d.weight[:, :, None], groups=mixer.conv_dim)
    query, key, value = (
        functional.silu(mixed.permute(0, 2, 3, 1).flatten(1, 2))
        .float()
        .split([mixer.key_dim, mixer.key_dim, mixer.value_dim], -1)
    )
    query = _unit_heads(query, mixer.num_k_heads, heads, mixer.head_k_dim**-0.5)
    key = _unit_heads(key, mixer.num_k_heads, heads, 1)
    beta = mixer.in_proj_b(hidden_states).sigmoid()
    log_decay = -mixer.A_log.float().exp() * functional.softplus(mixer.in_proj_a(hidden_states).float() + mixer.dt_bias)
    read = gated_delta_rule(query, key, value.unflatten(-1, (heads, -1)), padded(log_decay), padded(beta))
    gate = mixer.in_proj_z(hidden_states).unflatten(-1, (heads, -1))
    return mixer.out_proj(mixer.norm(read[:, :length].to(gate.dtype), gate).flatten(2))


def _unit_heads(x: Tensor, own_heads: int, value_heads: int, scale: float) -> Tensor:
    x = x.unflatten(-1, (own_heads, -1))
    x = x * (scale * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6))
    return x if own_heads == value_heads else x.repeat_interleave(value_heads // own_heads, 2)
