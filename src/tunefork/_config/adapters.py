"""The kinds of adapter, their settings, and what each can be combined with."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from tunefork._config.types import Settings, comma_separated, flag, number_pairs


@dataclass(frozen=True)
class AdapterKind:
    """What is known of an `--adapter` without torch. `_models/adapters/building.py` builds it."""

    # Those of the adapters' own settings that it takes.
    options: tuple[str, ...]
    # peft has only plain LoRA for experts.
    adapts_experts: bool = False
    # In place of the method's default.
    lr: float | None = None
    has_own_loss: bool = False
    why_no_fsdp: str | None = None
    # Whether `export` can add it into the model's weights.
    is_mergeable: bool = True
    # Whether saving reads frozen weights too, which must then be gathered from the device.
    saves_frozen_weights: bool = False


_LORA_OPTIONS = ("rslora", "targets", "train_tokens", "lora_dropout", "modules_to_save")
_PATTERNS = ("rank_pattern", "alpha_pattern")
ADAPTERS = {
    "lora": AdapterKind(_LORA_OPTIONS + _PATTERNS, adapts_experts=True),
    "dora": AdapterKind(_LORA_OPTIONS + _PATTERNS),
    "eva": AdapterKind(
        (*_LORA_OPTIONS, "eva_batches"),
        why_no_fsdp="reads activations from the whole model on every rank, before any could be sharded. "
        "Use --parallel ddp, or take one step that way and give its run to FSDP as --model.",
    ),
    "cpt": AdapterKind(
        ("shots",),
        # A context has few weights and few steps, and a projection keeps it from going far.
        lr=3e-3,
        has_own_loss=True,
        why_no_fsdp="replaces its weights in every pass, which FSDP would not follow. Use --parallel ddp.",
        is_mergeable=False,
        # peft saves a context as the sum of a frozen weight and a trained one.
        saves_frozen_weights=True,
    ),
    "none": AdapterKind(("train_tokens",)),
}


class AdapterSettings(Settings):
    """Adapter"""

    adapter: Literal["lora", "dora", "eva", "cpt", "none"] = "lora"
    """eva is LoRA begun from the data's activations, cpt tunes a prompt of examples, and none trains every weight."""
    rank: int = Field(16, ge=1)
    """LoRA's rank; with eva, the mean over the layers."""
    alpha: float = Field(32, gt=0)
    """LoRA's update is scaled by alpha / rank."""
    rslora: bool = False
    """Scale by alpha over the square root of the rank, which suits high ranks."""
    targets: Annotated[list[str] | None, BeforeValidator(comma_separated)] = Field(None, min_length=1)
    """Adapt only the layers with these parts in their names, as in q_proj,v_proj or experts. re:REGEX matches a whole
    name, and peft takes that library's usual ones. With images: text, projector, tower. Default: all of the text's."""
    lora_dropout: float = Field(0, ge=0, lt=1)
    """The share of each LoRA's input features that a step drops."""
    rank_pattern: Annotated[dict[str, PositiveInt] | None, BeforeValidator(number_pairs)] = None
    """Other ranks for the layers whose names end in these, as in q_proj=8,v_proj=32."""
    alpha_pattern: Annotated[dict[str, PositiveFloat] | None, BeforeValidator(number_pairs)] = None
    """Other alphas, in the same way."""
    modules_to_save: Annotated[list[str] | None, BeforeValidator(comma_separated)] = None
    """Modules that train whole beside the adapter, as in lm_head,norm."""
    train_tokens: Annotated[list[str] | None, BeforeValidator(comma_separated)] = None
    """Tokens whose embeddings train beside the adapter, or none. Default: the markers that the model never learned."""
    quantize: Literal["none", "nf4"] = "none"
    """Hold the frozen linear layers and experts in 4 bits (QLoRA)."""
    eva_batches: int = Field(16, ge=2)
    """With eva, the most batches to read while waiting for the layers to converge."""
    shots: int = Field(4, ge=1)
    """With cpt, the examples in the prompt."""

    @model_validator(mode="after")
    def _options_suit_the_adapter(self) -> Self:
        for name in dict.fromkeys(name for kind in ADAPTERS.values() for name in kind.options):
            is_set = getattr(self, name) != AdapterSettings.model_fields[name].default
            if is_set and name not in ADAPTERS[self.adapter].options:
                raise ValueError(f"{flag(name)} has no part in --adapter {self.adapter}: leave it out")
        return self


def why_incompatible(adapter: str, quantize: str, uses_fsdp: bool) -> str | None:
    kind = ADAPTERS[adapter]
    if kind.why_no_fsdp and uses_fsdp:
        return f"--adapter {adapter} {kind.why_no_fsdp}"
    if quantize != "none" and adapter == "none":
        return f"--quantize {quantize} freezes the weights, so it needs an adapter. Leave out --adapter none."
    return None
