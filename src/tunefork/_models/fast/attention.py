"""Plugging the forest's attention into transformers, so that no model is rewritten, and which models can take it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from tunefork._core.private_api import has_pluggable_attention
from tunefork._kernels.attention import ForestAttention

FOREST_ATTENTION = "tunefork_forest"
_HARMLESS_ARGUMENTS = {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict"}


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


def why_no_forest(model: Any) -> str | None:
    """What the model's class and config tell before anything is run."""
    if not has_pluggable_attention(model):
        return "its attention cannot be replaced"
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    return None


def has_window(config: Any) -> bool:
    config = config.get_text_config()
    if kinds := getattr(config, "layer_types", None):
        return "sliding_attention" in kinds
    return bool(getattr(config, "sliding_window", None))


def rope_thresholds(config: Any) -> list[int]:
    """The lengths past which long RoPE switches its frequencies, for every position of a forward pass."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [part for part in (rope, *rope.values()) if isinstance(part, dict)]
    return [part["original_max_position_embeddings"] for part in by_layer_type if part.get("rope_type") == "longrope"]
