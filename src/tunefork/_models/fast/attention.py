"""Plugging the forest's attention into transformers, so that no model is rewritten, and the layouts that it has."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from tunefork._core.private_api import has_pluggable_attention
from tunefork._devices import Capability, Device
from tunefork._kernels.attention import ForestAttention
from tunefork._models.head_files import is_encoder

FOREST_ATTENTION = "tunefork_forest"
# The keyword that tells a fused last layer to give only these nodes' hidden states.
WANTED_NODES = "wanted_nodes"
_HARMLESS_ARGUMENTS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "output_router_logits",
    "return_dict",
    WANTED_NODES,
}
_PLAIN_ATTENTION = {"full_attention", "sliding_attention", "attention"}
_WITHOUT_ATTENTION = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}


class ForestLayout(Enum):
    """How a forest goes through a model, the fastest first."""

    FLAT = auto()
    # As `folding.py` describes, with the forest's attention in the layers that have plain attention.
    FOLDED = auto()
    FOLDED_OWN_ATTENTION = auto()


class UnsupportedAttentionError(Exception):
    """The model asks attention for something that the forest would silently leave out."""


def _forest_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    forest_attention: ForestAttention | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_unknown_arguments(others | {"attention_mask": attention_mask})
    if forest_attention is None:
        raise UnsupportedAttentionError("it does not pass arguments on to its attention")
    return forest_attention(query, key, value, scaling, sliding_window), None


def refuse_unknown_arguments(arguments: Mapping[str, Any]) -> None:
    """What an unknown argument does may show only at lengths that the start-up check never reaches."""
    if unknown := [name for name, given in arguments.items() if name not in _HARMLESS_ARGUMENTS and _is_set(given)]:
        raise UnsupportedAttentionError(f"its attention takes {', '.join(unknown)}")


def _is_set(argument: Any) -> bool:
    return argument is not None and (isinstance(argument, Tensor) or bool(argument))


AttentionInterface.register(FOREST_ATTENTION, _forest_attention)


def why_not_layout(backbone: Any, layout: ForestLayout, device: Device) -> str | None:
    """What the model's class and config tell before anything is run."""
    if layout is ForestLayout.FOLDED_OWN_ATTENTION:
        return None
    if layout is ForestLayout.FOLDED and is_encoder(backbone.config):
        return "an encoder shares no prefixes"
    if reason := device.lacks(Capability.SDPA):
        return f"the forest's attention needs SDPA: {reason}"
    if not has_pluggable_attention(backbone):
        return "its attention cannot be replaced"
    others = set(getattr(backbone.config.get_text_config(), "layer_types", None) or []) - _PLAIN_ATTENTION
    if layout is ForestLayout.FOLDED:
        others -= _WITHOUT_ATTENTION
    elif any(isinstance(module, nn.Conv1d) for module in backbone.modules()):
        others = others or {"convolution"}
    return f"it has {' and '.join(sorted(others))} layers" if others else None


def has_window(config: Any) -> bool:
    config = config.get_text_config()
    if kinds := getattr(config, "layer_types", None):
        return "sliding_attention" in kinds
    return bool(getattr(config, "sliding_window", None))


def rope_thresholds(config: Any) -> list[int]:
    """The lengths past which long RoPE switches its frequencies, for every position of a forward pass."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [part for part in (rope, *rope.values()) if isinstance(part, dict)]
    thresholds = [
        part["original_max_position_embeddings"] for part in by_layer_type if part.get("rope_type") == "longrope"
    ]
    # Past this length Llama 4 scales its queries by their index in the batch, which left padding would shift.
    return thresholds + ([text.floor_scale - 1] if getattr(text, "attn_temperature_tuning", False) else [])
