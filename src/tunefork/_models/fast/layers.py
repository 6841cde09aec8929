"""The fused layers: a replacement `forward`, made of few autograd functions, for each module that has one.

They make fewer passes over memory, and keep less of it. `families.py` says which modules qualify.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunefork._devices import Device
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.delta_rule import CHUNK, gated_delta_rule
from tunefork._kernels.pointwise import Activation, Angles, Rotary
from tunefork._models.fast import families
from tunefork._models.fast.attention import WANTED_NODES, refuse_unknown_arguments
from tunefork._models.fast.experts import grouped_experts
from tunefork._models.fast.families import Family
from tunefork._models.fast.projections import Norm, OperandCache, Projections
from tunefork._models.fast.savings import Tiles
from tunefork._models.structure import backbone_of, decoder_layers, head_modules, vision_modules

_Project = Callable[..., Projections]


class FusedModel:
    def __init__(self, model: Any, device: Device, dtype: torch.dtype, cache: OperandCache, tiles: Tiles) -> None:
        backbone = backbone_of(model)
        family, project = families.family_of(backbone), partial(Projections, device=device, dtype=dtype, cache=cache)
        # The linear layers with their LoRA, the norms, the MLPs and the experts.
        self.parts: dict[nn.Module, Callable[..., Tensor]] = grouped_experts(backbone, device, dtype)
        self._kinds = ["experts"] if self.parts else []
        # An image's features are kept, so they must not depend on the path that was on when they were made.
        # A classifier's head computes in fp32.
        apart = {*vision_modules(model).values(), *nn.ModuleList(head_modules(model).values()).modules()}
        for module in model.modules():
            if families.is_projection(module) and module not in apart:
                self._add("linear layers", module, partial(_project, project([module])))
        for module in backbone.modules():
            if norm := families.norm_of(family, module):
                self._add("norms", module, partial(norm, device))
            elif mlp := families.gated_mlp_of(family, module):
                self._add("MLPs", module, _GatedMlp(*mlp, project))
            elif is_fusable_delta_net(module, device):
                self._add("linear attention", module, partial(delta_net, module))
        layers, rope = decoder_layers(model), _Rope(device)
        self.layers: dict[nn.Module, Callable[..., Tensor]] = {
            layer: _DecoderLayer(layer, family, project, rope, tiles, is_last=layer is layers[-1])
            for layer in layers
            if family.is_whole and all(families.is_projection(getattr(layer.self_attn, f"{x}_proj")) for x in "qkvo")
        }

    @property
    def parts_in_words(self) -> str:
        kinds = sorted(set(self._kinds), key=str.lower)
        return f"these are fused: {', '.join(kinds)}" if kinds else "nothing is fused"

    def _add(self, kind: str, module: nn.Module, forward: Callable[..., Tensor]) -> None:
        self.parts[module] = forward
        self._kinds.append(kind)


def _project(projection: Projections, x: Tensor) -> Tensor:
    return projection(x.reshape(-1, x.shape[-1]))[0].contiguous().unflatten(0, x.shape[:-1])


class _GatedMlp:
    def __init__(
        self, layers: Sequence[nn.Module], activation: Activation, project: _Project, norm: Norm | None = None
    ) -> None:
        gate, up, down = layers
        self._up_and_gate = project([up, gate], norm=norm)
        self._down = project([down], activation=activation)

    def __call__(self, x: Tensor) -> Tensor:
        return self.on_rows(x.reshape(-1, x.shape[-1])).contiguous().unflatten(0, x.shape[:-1])

    def on_rows(self, rows: Tensor) -> Tensor:
        return self._down(*self._up_and_gate(rows))[0]


class _Rope:
    """The layers of a pass are given the same angles, so they are laid out for the kernel once."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._latest: tuple[Tensor, Angles] | None = None

    def __call__(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if self._latest is None or self._latest[0] is not sin:
            self._latest = sin, Angles.of(cos, sin)
        rotate, angles = kernel(Operator.ROTARY, self._device), self._latest[1]
        if torch.is_grad_enabled():
            return Rotary.apply(rotate, angles, query, key)
        return rotate(query, key, angles.cos, angles.sin)


class _DecoderLayer:
    """For one flat row of tokens that brings its own attention, as a forest and the sampler do."""

    def __init__(self, layer: Any, family: Family, project: _Project, rope: _Rope, tiles: Tiles, is_last: bool) -> None:
        self._layer, self._rope, self._tiles, self._is_last = layer, rope, tiles, is_last
        self._attention = attention = layer.self_attn
        self._window = family.window(attention)
        # Gemma has a norm on each side of the attention and of the MLP.
        self._has_post_norms = hasattr(layer, "post_feedforward_layernorm")
        self._before_mlp = layer.pre_feedforward_layernorm if self._has_post_norms else layer.post_attention_layernorm
        self._residual_factor = getattr(layer, "residual_multiplier", 1)
        before_attention = families.norm_of(family, layer.input_layernorm)
        self._qkv = project([attention.q_proj, attention.k_proj, attention.v_proj], norm=before_attention)
        self._out = project([attention.o_proj])
        mlp = families.gated_mlp_of(family, layer.mlp)
        self._mlp = _GatedMlp(*mlp, project, families.norm_of(family, self._before_mlp)) if mlp else None

    def __call__(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if arguments or "forest_attention" not in keywords:
            return type(self._layer).forward(self._layer, hidden_states, *arguments, **keywords)
        attend, angles = keywords.pop("forest_attention"), keywords.pop("position_embeddings")
        wanted = keywords.pop(WANTED_NODES, None)
        refuse_unknown_arguments(keywords)
        rows = hidden_states.squeeze(0)  # (tokens, hidden size)
        attended = self._attend(rows, attend, *angles)
        if self._is_last and wanted is not None:
            # No later layer attends to the other nodes.
            rows, attended = rows.index_select(0, wanted), attended.index_select(0, wanted)
        if self._mlp:
            return self._tiles(self._after_attention, rows[None], attended)
        # A router must see all tokens at once. The experts after it have tiles of their own.
        return self._with_mlp(self._tiles(self._with_attended, rows, attended))

    def _attend(self, rows: Tensor, attend: Callable[..., Tensor], cos: Tensor, sin: Tensor) -> Tensor:
        # Attention takes (1, heads, tokens, size), as in transformers.
        heads = (each.transpose(0, 1)[None] for each in self._tiles(self._heads, rows, cos, sin))
        return attend(*heads, self._attention.scaling, self._window).reshape(len(rows), -1)

    def _heads(self, rows: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each is (tokens, its heads, size)."""
        attention = self._attention
        query, key, value = (each.unflatten(1, (-1, attention.head_dim)) for each in self._qkv(rows))
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm(query), attention.k_norm(key)
        if getattr(attention, "use_rope", True):
            query, key = self._rope(query, key, cos, sin)
        return query, key, value

    def _after_attention(self, hidden_states: Tensor, attended: Tensor) -> Tensor:
        return self._with_mlp(self._with_attended(hidden_states.squeeze(0), attended))

    def _with_attended(self, rows: Tensor, attended: Tensor) -> Tensor:
        update = self._out(attended)[0]
        if self._has_post_norms:
            update = self._layer.post_attention_layernorm(update)
        return rows.add(update, alpha=self._residual_factor)

    def _with_mlp(self, rows: Tensor) -> Tensor:
        update = self._mlp.on_rows(rows) if self._mlp else self._layer.mlp(self._before_mlp(rows[None])).squeeze(0)
        if self._has_post_norms:
            update = self._layer.post_feedforward_layernorm(update)
        # FSDP warns of a layer that returns a view.
        return rows[None].add(update[None], alpha=self._residual_factor)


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
