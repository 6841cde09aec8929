"""The fused layers: a replacement `forward`, made of few autograd functions, for each module that has one.

They make fewer passes over memory, and keep less of it. `families.py` says which modules qualify.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunefork._devices import Device
from tunefork._kernels.pointwise import RmsNorm, Rotary, apply_rope, inverse_rms, normalise
from tunefork._models.fast import families
from tunefork._models.fast.attention import refuse_unknown_arguments
from tunefork._models.fast.projections import Projections

_Project = Callable[..., Projections]


def fused_forwards(model: nn.Module, device: Device, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Tensor]]:
    project = partial(Projections, device=device, dtype=dtype)
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in model.modules():
        if families.is_projection(module):
            forwards[module] = partial(_project, project([module]))
        elif families.is_rms_norm(module):
            forwards[module] = partial(_normalise, module)
        elif families.is_swiglu(module):
            forwards[module] = _Swiglu(module, project)
        elif families.is_decoder_layer(module):
            forwards[module] = _DecoderLayer(module, project)
    return forwards


def _project(projection: Projections, x: Tensor) -> Tensor:
    return projection(x.reshape(-1, x.shape[-1]))[0].contiguous().unflatten(0, x.shape[:-1])


def _normalise(norm: Any, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return normalise(x, inverse_rms(x, norm.variance_epsilon), norm.weight)
    return RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _Swiglu:
    def __init__(self, mlp: Any, project: _Project, norm: Any = None) -> None:
        self._up_and_gate = project([mlp.up_proj, mlp.gate_proj], norm=norm)
        self._down = project([mlp.down_proj])

    def __call__(self, x: Tensor) -> Tensor:
        return self.on_rows(x.reshape(-1, x.shape[-1])).contiguous().unflatten(0, x.shape[:-1])

    def on_rows(self, rows: Tensor) -> Tensor:
        return self._down(*self._up_and_gate(rows))[0]


class _DecoderLayer:
    """For one flat row of tokens that brings its own attention, as a forest and the sampler do."""

    def __init__(self, layer: Any, project: _Project) -> None:
        self._layer = layer
        self._attention = attention = layer.self_attn
        self._window = families.window_of(attention)
        self._normalises_heads = families.normalises_heads(attention)
        self._qkv = project([attention.q_proj, attention.k_proj, attention.v_proj], norm=layer.input_layernorm)
        self._out = project([attention.o_proj])
        is_swiglu = families.is_swiglu(layer.mlp)
        self._swiglu = _Swiglu(layer.mlp, project, layer.post_attention_layernorm) if is_swiglu else None

    def __call__(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if arguments or "forest_attention" not in keywords:
            return type(self._layer).forward(self._layer, hidden_states, *arguments, **keywords)
        attend, angles = keywords.pop("forest_attention"), keywords.pop("position_embeddings")
        refuse_unknown_arguments(keywords)
        rows = hidden_states.squeeze(0)  # (tokens, hidden size)
        rows = rows + self._attend(rows, attend, *angles)
        if self._swiglu:
            return rows[None] + self._swiglu.on_rows(rows)
        return rows + self._layer.mlp(self._layer.post_attention_layernorm(rows[None]))

    def _attend(self, rows: Tensor, attend: Callable[..., Tensor], cos: Tensor, sin: Tensor) -> Tensor:
        attention, size = self._attention, self._attention.head_dim
        # Each is (tokens, its heads, size).
        query, key, value = (each.unflatten(1, (-1, size)) for each in self._qkv(rows))
        if self._normalises_heads:
            query, key = attention.q_norm(query), attention.k_norm(key)
        rope = Rotary.apply if torch.is_grad_enabled() else apply_rope
        cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)[..., : size // 2]
        # Attention takes (1, heads, tokens, size), as in transformers.
        heads = (each.transpose(0, 1)[None] for each in (rope(query, cos, sin), rope(key, cos, sin), value))
        return self._out(attend(*heads, attention.scaling, self._window).reshape(len(rows), -1))[0]
