"""LoRA, its rank-stabilised form and DoRA, on linear layers and on experts: adding them, and merging them."""

import re
import warnings
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunefork._config import ADAPTERS, AdapterSettings, flag
from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._core.private_api import clear_merge_cache, peft_without_bitsandbytes
from tunefork._devices import Cpu, Device
from tunefork._models.adapters.whole_modules import whole_modules
from tunefork._models.moving import temporarily_on
from tunefork._models.source import is_multimodal
from tunefork._models.structure import (
    expert_stacks,
    experts_per_token,
    has_score_head,
    language_model_of,
    linear_layers,
    reader_of,
    text_only_name,
    vision_layers,
)

VISION_TARGETS = ("projector", "tower")


def lora_config(model: Any, settings: AdapterSettings, fixed: Collection[str] = (), **others: Any) -> LoraConfig:
    """Routers stay frozen. If a run has `fixed` the layers that it adapts, the targets are chosen among those."""
    layers = [name for name in linear_layers(model) if not _is_router(model, name)]
    stacks = list(expert_stacks(model)) if ADAPTERS[settings.adapter].adapts_experts else []
    if names := set(map(text_only_name, fixed)):
        layers, stacks = [name for name in linear_layers(model) if text_only_name(name) in names], []
    whole = whole_modules(model, settings.modules_to_save or [])
    wanted = settings.targets
    for_images = _for_images(model, [word for word in wanted or () if word in VISION_TARGETS])
    layers, for_images = (
        [name for name in names if not any(f"{name}.".startswith(f"{outer}.") for outer in whole)]
        for names in (layers, for_images)
    )
    for_text = [word for word in wanted or () if word not in VISION_TARGETS]
    targets = set(for_images)
    if named := [word for word in for_text if word != "text"]:
        targets |= _chosen(layers + stacks, _wanted(model, named))
    if not wanted or "text" in for_text:
        targets |= _chosen(layers + stacks, None)
    on_experts = _for_experts(model, [name for name in stacks if name in targets], settings)
    for option in ("rank_pattern", "alpha_pattern"):
        on_experts[option] = _checked_pattern(option, getattr(settings, option) or {}, targets) | on_experts.get(
            option, {}
        )
    return LoraConfig(
        task_type=task_of(model),
        target_modules=[name for name in layers + for_images if name in targets],
        r=settings.rank,
        lora_alpha=_plain_number(settings.alpha),
        use_rslora=settings.rslora,
        use_dora=settings.adapter == "dora",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **on_experts,
        **others,
    )


def _for_images(model: Any, parts: list[str]) -> list[str]:
    layers = vision_layers(model) if parts else {}
    for part in parts:
        if not layers[part]:
            raise RefusedError(
                f"This model's {part} has no linear layer to adapt. "
                "Train it whole, as in --modules-to-save multi_modal_projector."
            )
    return [name for part in dict.fromkeys(parts) for name in layers[part]]


def _wanted(model: Any, targets: list[str] | None) -> list[str] | None:
    if targets != ["peft"]:
        return targets
    family = model.config.get_text_config().model_type
    if family not in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        raise RefusedError(f"peft has no usual layers for {family}. Name them in --targets or target_modules.")
    return list(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[family])


def _checked_pattern(option: str, pattern: dict[str, Any], targets: set[str]) -> dict[str, Any]:
    for key in pattern:
        if not any(_matches(rf"(.*\.)?({key})", name) for name in targets):
            raise RefusedError(f"{flag(option)} has {key}, which ends the name of no layer that is adapted.")
    return {key: _plain_number(value) for key, value in pattern.items()}


def _matches(expression: str, name: str) -> bool:
    try:
        return bool(re.fullmatch(expression, name))
    except re.error as error:
        raise RefusedError(f"{expression} is no regular expression: {error}.") from None


def _for_experts(model: Any, stacks: list[str], settings: AdapterSettings) -> dict[str, Any]:
    """The experts that a token meets have `--rank` between them, and the scale of the other layers."""
    if not stacks:
        return {}
    rank = max(1, settings.rank // experts_per_token(model.config))
    alpha = settings.alpha * (rank / settings.rank) ** (0.5 if settings.rslora else 1)
    ends = sorted({".".join(name.split(".")[-2:]) for name in stacks})
    return {
        "target_parameters": stacks,
        "rank_pattern": dict.fromkeys(ends, rank),
        "alpha_pattern": dict.fromkeys(ends, _plain_number(alpha)),
    }


def _is_router(model: Any, name: str) -> bool:
    """A shared expert's `gate_proj` is none."""
    block, is_gate, _ = f"{name}.".partition(".gate.")
    return "router" in name.split(".") or (bool(is_gate) and hasattr(model.get_submodule(block), "experts"))


def _plain_number(number: float) -> Any:
    return int(number) if number == int(number) else number


def with_lora(model: Any, config: LoraConfig, device: Device, seed: int) -> Any:
    needs_exact_targets = is_multimodal(model.config) or bool(expert_stacks(model))
    # peft would work out DoRA's magnitudes on the host, or on one of the few devices that it knows.
    with peft_without_bitsandbytes():
        model = get_peft_model(model, replace(config, use_dora=False))
    if needs_exact_targets:
        model.active_peft_config.target_modules = _exact_targets(model)
    # peft's own draw is rounded to the frozen weights' dtype, which would make it depend on the precision.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_A." in name and not weight.is_meta:
            bound = weight[0].numel() ** -0.5
            nn.init.uniform_(weight, -bound, bound, generator=generator)
    if config.use_dora:
        _add_magnitudes(model, device)
    return model


def _exact_targets(model: Any) -> str | list[str]:
    """peft shortens targets to endings such as `up_proj`, which on loading would also take in towers and experts."""
    names = [
        name
        for name, module in language_model_of(model).named_modules()
        if isinstance(module, lora.LoraLayer) and not isinstance(module, lora.ParamWrapper)
    ]
    if not names or not is_multimodal(model.config):
        return names
    # A pattern, which peft does not shorten. On the text-only class it then fails, and does not leave weights unread.
    return "|".join(map(re.escape, names))


def _add_magnitudes(model: Any, device: Device) -> None:
    name = model.active_adapter
    model.peft_config[name].use_dora = True
    for layer in [module for module in model.modules() if isinstance(module, lora.LoraLayer)]:
        if not hasattr(layer, "lora_A") or name not in layer.lora_A or layer.lora_A[name].weight.ndim != 2:
            raise RefusedError("DoRA is offered on linear layers only, and this adapter has others.")
        layer.use_dora[name], layer.lora_variant[name] = True, DoraLinearVariant()
        with temporarily_on(device, layer), torch.no_grad():
            layer.lora_variant[name].init(layer, name)


def task_of(model: Any) -> str:
    if (reader := reader_of(model)) and reader.head.kind == "vector":
        return "FEATURE_EXTRACTION"
    return "SEQ_CLS" if has_score_head(model) else "CAUSAL_LM"


def _chosen(names: list[str], wanted: list[str] | None) -> set[str]:
    """The names that have one of the `wanted` among their parts; by default all."""

    def has(name: str, word: str) -> bool:
        if word.startswith("re:"):
            return _matches(word.removeprefix("re:"), name)
        # Experts hold these two projections as one weight.
        spellings = [name.replace("experts.gate_up_proj", f"experts.{half}") for half in ("gate_proj", "up_proj")]
        return any(f".{word}." in f".{each}." for each in (name, *spellings))

    for word in wanted or []:
        if not any(has(name, word) for name in names):
            known = sorted({part for name in names for part in name.split(".")[-2:] if not part.isdigit()})
            raise RefusedError(
                f"--targets {word} names no linear layer. This model has {', '.join(known)}.{did_you_mean(word, known)}"
            )
    return {name for name in names if not wanted or any(has(name, word) for word in wanted)}


def adapted_share(model: Any) -> float:
    """Of the weights that text reaches, embeddings included, the share that a LoRA adds to."""
    adapted = sum(
        (layer.get_param() if isinstance(layer, lora.ParamWrapper) else layer.get_base_layer().weight).numel()
        for layer in model.modules()
        if isinstance(layer, lora.LoraLayer)
    )
    return adapted / sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)


@torch.no_grad()
def keep_new_dora_neutral(modules: Iterable[Any]) -> None:
    """Until it trains, B is zero and each magnitude is the length of its row. Call this when those rows change."""
    for layer in modules:
        for name, magnitudes in layer.lora_magnitude_vector.items() if isinstance(layer, lora.Linear) else ():
            lora_b = layer.lora_B[name].weight
            if not lora_b.is_meta and not lora_b.any():
                rows = layer.base_layer.weight.T if layer.fan_in_fan_out else layer.base_layer.weight
                magnitudes.weight.copy_(rows.float().norm(dim=1))


def merged(model: Any, device: Device) -> Any:
    """The transformers model inside a peft model, with the adapter added into its weights."""
    ends = [end for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end is not None]
    if len(ends) == 2 and any(isinstance(end, LoraLayer) for end in ends):
        _untie(*ends)
    # These two may be tied, and what is merged into them is too little to be worth the journey.
    for end in ends:
        merge_layers(end, Cpu())
    merge_layers(model, device)
    # Not `unload`, which would drop the modules that trained whole, such as a reward model's score layer.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged|Input and output embeddings are no longer")
        return model.merge_and_unload()


def merge_layers(module: nn.Module, device: Device) -> None:
    for layer in module.modules():
        if isinstance(layer, BaseTunerLayer) and not layer.merged:
            with temporarily_on(device, layer):
                layer.merge()
                if isinstance(layer, LoraLayer):
                    # DoRA keeps its norms for an unmerge, and they would stay behind on the device.
                    clear_merge_cache(layer)


def _untie(embedding: Any, head: Any) -> None:
    """A LoRA update to one of the two must not reach the other."""
    embedding, head = (end.get_base_layer() if isinstance(end, LoraLayer) else end for end in (embedding, head))
    if head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
