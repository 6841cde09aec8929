"""An adapter that an earlier run, or another tool, has saved."""

from collections.abc import Iterable
from typing import Any

from peft import (
    LoraConfig,
    PeftConfig,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from torch import Tensor

from tunefork._config import TrainSettings, flag
from tunefork._core.errors import RefusedError
from tunefork._devices import Device
from tunefork._models.adapters.lora import task_of, with_lora
from tunefork._models.adapters.whole_modules import saved_copies
from tunefork._models.location import refusing_unreadable
from tunefork._models.source import ModelSource, is_multimodal
from tunefork._models.structure import expert_stacks, is_experts, text_only_name

# Of the names in an adapter's file.
_PREFIX = "base_model.model."


def inherited_settings(source: ModelSource, settings: TrainSettings) -> dict[str, Any]:
    """An adapter that goes on training keeps its kind and its shape."""
    if not source.adapter:
        return {}
    stored = source.adapter_config
    if (method := stored.get("peft_type")) != "LORA":
        raise RefusedError(f"{source.adapter} is a {method} adapter, and only LoRA, DoRA and EVA can go on training.")
    if settings.adapter == "none" and source.quantize != "none":
        raise RefusedError(f"{source.adapter} was trained on quantised weights. Train its `tunefork export` instead.")
    if settings.adapter == "none":
        return {}
    inherited = {
        # EVA is a way to begin, and from then on it is LoRA.
        "adapter": "dora" if stored.get("use_dora") else "lora",
        "rank": stored["r"],
        "alpha": stored["lora_alpha"],
        "rslora": bool(stored.get("use_rslora")),
        "targets": None,
        **dict.fromkeys(("train_tokens", "rank_pattern", "alpha_pattern", "modules_to_save")),
    }
    if source.quantize != "none":
        inherited["quantize"] = source.quantize
    for name, value in inherited.items():
        if name in settings.model_fields_set and getattr(settings, name) != value:
            has = f"its own {name.removeprefix('train_')}" if value is None else f"{name} {value}"
            raise RefusedError(
                f"The adapter in {source.adapter} has {has}. Leave out {flag(name)} to train it on, "
                "or begin a new adapter on its `tunefork export`."
            )
    return inherited


def changes_its_base(source: ModelSource) -> bool:
    """PiSSA, OLoRA and their like take their first values out of the base's weights, again at each loading.

    An adapter with `bias` brings the base's biases.
    """
    begun_by = source.adapter_config.get("init_lora_weights")
    brings_biases = source.adapter_config.get("bias", "none") != "none"
    return brings_biases or (isinstance(begun_by, str) and begun_by not in ("gaussian", "eva"))


def with_saved_adapter(model: Any, folder: str, device: Device, empty: bool = False, trains: bool = False) -> Any:
    """A language model's adapter also fits the reward model that is made from it."""
    with refusing_unreadable(folder):
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode, config.task_type = False, task_of(model)
        if isinstance(config, LoraConfig):
            config.lora_dropout = 0.0  # A run has its own, which the fused layers need not know of.
        saved = load_peft_weights(folder, device="cpu")
        if is_lora := isinstance(config, LoraConfig):
            saved = _for_published_class(model, config, saved)
            if config.init_lora_weights == "eva":
                config.init_lora_weights, config.eva_config = True, None
        rows = getattr(config, "trainable_token_indices", None)
        absent = _absent_layers(model, rows) if isinstance(rows, dict) else []
        if absent:
            config.trainable_token_indices = {key: ids for key, ids in (rows or {}).items() if key not in absent}
        absent += _absent_layers(model, {*(config.modules_to_save or ())} & {"lm_head"}) if is_lora else []
        model = with_lora(model, config, device, seed=0) if is_lora else get_peft_model(model, config)
        for copy in saved_copies(model).values() if trains else ():
            copy.float()
        if empty:
            return model
        own = get_peft_model_state_dict(model, save_embedding_layers=False if rows else "auto")
    saved = {name: weight for name, weight in saved.items() if not any(f".{key}." in name for key in absent)}
    strangers = [name for name in saved if name not in own or own[name].shape != saved[name].shape]
    if unfit := strangers or [name for name in own if name not in saved and ".score." not in name]:
        raise RefusedError(f"The adapter in {folder} does not fit its base model at {unfit[0]}.")
    set_peft_model_state_dict(model, own | saved)
    return model


def _for_published_class(model: Any, config: LoraConfig, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes the config target just the layers that the weights are for, and gives the weights under their names.

    An adapter may have been made on a multimodal model's text-only class. Its
    targets may be endings that would now also take in towers or experts.
    """
    if not is_multimodal(model.config) and not expert_stacks(model):
        return saved
    modules = dict(model.named_modules())
    published = {text_only_name(name): name for name in modules} | {name: name for name in modules}

    def renamed(name: str) -> str:
        parts = name.split(".")
        ends = (end for end in range(len(parts), 0, -1) if ".".join(parts[:end]) in published)
        return name if (end := next(ends, None)) is None else ".".join([published[".".join(parts[:end])], *parts[end:]])

    weights = {renamed(name.removeprefix(_PREFIX)): weight for name, weight in saved.items()}
    adapted = {name.partition(".lora_")[0].removesuffix(".base_layer") for name in weights if ".lora_" in name}
    config.target_modules = {name for name in adapted if name in modules and not is_experts(modules[name])}
    for option in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(by_name := getattr(config, option), dict):
            setattr(config, option, {published.get(name, name): value for name, value in by_name.items()})
    return {_PREFIX + name: weight for name, weight in weights.items()}


def _absent_layers(model: Any, keys: Iterable[str]) -> list[str]:
    """A reward model has no head for an adapter's trained tokens, or to train whole."""
    names = [name for name, _ in model.named_modules()]
    return [key for key in keys if not any(name.endswith(key) for name in names)]
