"""`--context-length`: stretching a model's RoPE by YaRN (arXiv:2309.00071). Nothing here imports torch."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from tunefork._core.errors import RefusedError

_CHANGED = ("max_position_embeddings", "rope_parameters", "head_dim")


def extend_context(config: Any, length: int, name: str, earlier: Mapping[str, Any]) -> Mapping[str, Any]:
    """Changes the config of the model `name`. Gives the changes with any `earlier`, as `from_pretrained`'s keywords."""
    text = config.get_text_config()
    own, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None)

    def refusal(reason: str) -> RefusedError:
        return RefusedError(f"{name} is a {config.model_type} model, and cannot take --context-length: {reason}.")

    if own == length:
        return earlier
    if own and length < own:
        raise RefusedError(
            f"{name} already takes {own:,} tokens, and --context-length only extends. To cut records, use --max-length."
        )
    if not type(text).__module__.startswith("transformers.models."):
        raise refusal("its own code decides what a scaled RoPE means")
    kind = "alibi" if getattr(text, "alibi", False) else getattr(text, "position_embedding_type", "rope")
    if not own or not rope or kind not in ("rope", "rotary"):
        raise refusal("it has no RoPE that YaRN could stretch")
    # Where layers differ, those with a window never see a longer distance, and stay as they are.
    rope = deepcopy(rope)
    by_layer = {kind: each for kind, each in rope.items() if isinstance(each, dict)}
    for part in [each for kind, each in by_layer.items() if kind != "sliding_attention"] if by_layer else [rope]:
        if (stretched := _stretched(part, own, length)) is None:
            raise refusal(f"its RoPE has {part['rope_type']} scaling, which YaRN would replace")
        part.pop("type", None)  # The old name of `rope_type`.
        part.update(stretched)
    changes = {**earlier.get("text_config", earlier), "max_position_embeddings": length, "rope_parameters": rope}
    if getattr(text, "head_dim", 0) is None:  # transformers' YaRN fails where this is left open.
        changes["head_dim"] = text.hidden_size // text.num_attention_heads
    changes = changes if text is config else {"text_config": changes}
    apply_changes(config, changes)
    if not _can_be_read_again(text):
        raise refusal("transformers has no YaRN for its family")
    return changes


def _stretched(rope: Mapping[str, Any], own: int, length: int) -> dict[str, Any] | None:
    """The parameters that change. None for a scaling that cannot be taken further."""
    match rope["rope_type"]:
        case "default":
            return {"rope_type": "yarn", "factor": length / own, "original_max_position_embeddings": own}
        case "yarn":
            # A config may have the factor already, and still state the original length.
            return {"factor": max(length / rope["original_max_position_embeddings"], rope["factor"] or 1)}
        case "llama3":
            # This is YaRN's ramp with other ends. Replacing it would undo what the model learned under it.
            return {"factor": rope["factor"] * length / own}
    return None


def _can_be_read_again(text: Any) -> bool:
    """Phi-3, for one, takes `yarn` for an old name of LongRoPE."""
    try:
        return bool(type(text).from_dict(deepcopy(text.to_dict())).rope_parameters == text.rope_parameters)
    except (ValueError, KeyError, StrictDataclassError):
        return False


def apply_changes(config: Any, changes: Mapping[str, Any]) -> None:
    """Those that `extend_context` gave. They may come from someone else's file, which must set nothing more."""
    of_text = changes.get("text_config", changes)
    for key in of_text.keys() & set(_CHANGED):
        setattr(config.get_text_config(), key, deepcopy(of_text[key]))
