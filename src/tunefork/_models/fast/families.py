"""The model families whose layers are fused: which modules compute exactly what a fused one does.

Families copy Llama's layers under their own names. A look-alike might clamp, which a short check can miss, so a module
counts only if its `forward` has the very bytecode of a known one. Any other model runs on its own layers.
"""

import sys
from collections.abc import Callable
from functools import cache
from inspect import unwrap
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from tunefork._models.quantization.linear import Nf4Linear

_LINEAR = (nn.Linear, Nf4Linear)
# Each kind of attention, and where it finds its sliding window.
_WINDOWS: dict[type, Callable[[Any], int | None]] = {
    llama.LlamaAttention: lambda _: None,
    MistralAttention: lambda attention: getattr(attention.config, "sliding_window", None),
    Qwen2Attention: lambda attention: attention.sliding_window,
    Qwen3Attention: lambda attention: attention.sliding_window,
}


def is_projection(module: Any) -> bool:
    if type(module) is lora.Linear:
        is_plain_lora = len(module.lora_A) == 1 and not module.lora_variant and not any(module.lora_bias.values())
        return is_plain_lora and type(module.base_layer) in _LINEAR
    return type(module) in _LINEAR


def is_rms_norm(module: nn.Module) -> bool:
    return _is_like(llama.LlamaRMSNorm, module)


def is_swiglu(module: Any) -> bool:
    return (
        _is_like(llama.LlamaMLP, module)
        and isinstance(module.act_fn, nn.SiLU | SiLUActivation)
        and all(map(is_projection, (module.gate_proj, module.up_proj, module.down_proj)))
    )


def is_decoder_layer(layer: Any) -> bool:
    """Its MLP may be of any kind."""
    if not _is_like(llama.LlamaDecoderLayer, layer):
        return False
    attention = layer.self_attn
    family = sys.modules[type(attention).__module__]
    return (
        any(_is_like(known, attention) for known in _WINDOWS)
        and _has_llama_rope(family.apply_rotary_pos_emb)
        and all(is_projection(getattr(attention, f"{name}_proj")) for name in "qkvo")
        and all(map(is_rms_norm, (layer.input_layernorm, layer.post_attention_layernorm)))
    )


def window_of(attention: nn.Module) -> int | None:
    return next(window(attention) for known, window in _WINDOWS.items() if _is_like(known, attention))


def normalises_heads(attention: nn.Module) -> bool:
    return _is_like(Qwen3Attention, attention)


@cache
def _has_llama_rope(apply_rope: Callable[..., Any]) -> bool:
    """Some families pair neighbours, not halves. A decorator hides this function's code, so it is tried."""
    x = torch.arange(8.0).view(1, 1, 1, 8)
    arguments = x, x, x[0].cos(), x[0].sin()
    return all(map(torch.equal, apply_rope(*arguments), llama.apply_rotary_pos_emb(*arguments)))


def _is_like(known: Any, module: nn.Module) -> bool:
    ours, theirs = (getattr(unwrap(kind.forward), "__code__", None) for kind in (known, type(module)))
    return all(getattr(ours, part) == getattr(theirs, part, None) for part in ("co_code", "co_names", "co_consts"))
