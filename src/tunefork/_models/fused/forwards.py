"""A replacement `forward` for each module that has one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tunefork._devices import Device
from tunefork._models.attention import refuse_unknown_arguments
from tunefork._models.fused import recognition
from tunefork._models.fused.pointwise import RmsNorm, Rotary, inverse_rms, normalise, rotate
from tunefork._models.fused.projections import Projections

_Project = Callable[..., Projections]


def fused_forwards(model: nn.Module, device: Device, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Tensor]]:
    project = partial(Projections, device=device, dtype=dtype)
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in model.modules():
        if recognition.is_projection(module):
            forwards[module] = partial(_project, project([module]))
        elif recognition.is_rms_norm(module):
            forwards[module] = partial(_normalise, module)
        elif recognition.is_swiglu(module):
            forwards[module] = _Swiglu(module, project)
        elif recognition.is_decoder_layer(module):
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
        self._widen = project([mlp.up_proj, mlp.gate_proj], norm=norm)
        self._narrow = project([mlp.down_proj])

    def __call__(self, x: Tensor) -> Tensor:
        return self.on_rows(x.reshape(-1, x.shape[-1])).contiguous().unflatten(0, x.shape[:-1])

    def on_rows(self, rows: Tensor) -> Tensor:
        return self._narrow(*self._widen(rows))[0]


class _DecoderLayer:
    """For one flat row of tokens that brings its own attention, as a forest and the sampler do."""

    def __init__(self, layer: Any, project: _Project) -> None:
        self._layer = layer
        self._attention = attention = layer.self_attn
        self._window = recognition.window_of(attention)
        self._normalises_heads = recognition.normalises_heads(attention)
        self._into_heads = project([attention.q_proj, attention.k_proj, attention.v_proj], norm=layer.input_layernorm)
        self._out_of_heads = project([attention.o_proj])
        is_swiglu = recognition.is_swiglu(layer.mlp)
        self._swiglu = _Swiglu(layer.mlp, project, layer.post_attention_layernorm) if is_swiglu else None

    def __call__(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if arguments or "forest_attention" not in keywords:
            return type(self._layer).forward(self._layer, hidden_states, *arguments, **keywords)
        attend, angles = keywords.pop("forest_attention"), keywords.pop("position_embeddings")
        refuse_unknown_arguments(keywords)
        rows = hidden_states.squeeze(0)
        rows = rows + self._attend(rows, attend, *angles)
        if self._swiglu:
            return rows[None] + self._swiglu.on_rows(rows)
        return rows + self._layer.mlp(self._layer.post_attention_layernorm(rows[None]))

    def _attend(self, rows: Tensor, attend: Callable[..., Tensor], cos: Tensor, sin: Tensor) -> Tensor:
        attention, size = self._attention, self._attention.head_dim
        query, key, value = (each.unflatten(1, (-1, size)) for each in self._into_heads(rows))
        if self._normalises_heads:
            query, key = attention.q_norm(query), attention.k_norm(key)
        turn = Rotary.apply if torch.is_grad_enabled() else rotate
        cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)[..., : size // 2]
        heads = (each.transpose(0, 1)[None] for each in (turn(query, cos, sin), turn(key, cos, sin), value))
        return self._out_of_heads(attend(*heads, attention.scaling, self._window).reshape(len(rows), -1))[0]
