"""Deciding which weights train. peft does the method and owns the file format."""

from typing import Any

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunefork._config import TrainSettings
from tunefork._devices import Device, Precision
from tunefork._errors import RefusedError
from tunefork._models.loading import load_base_model
from tunefork._models.source import ModelSource, refusing_unreadable


def inherited_settings(source: ModelSource, settings: TrainSettings) -> dict[str, Any]:
    """An adapter that goes on training keeps its rank and alpha."""
    if not source.adapter or settings.adapter == "none":
        return {}
    if (method := source.adapter_config.get("peft_type")) != "LORA":
        raise RefusedError(f"{source.adapter} is a {method} adapter, and only LoRA can go on training.")
    inherited = {"rank": source.adapter_config["r"], "alpha": source.adapter_config["lora_alpha"]}
    for name, value in inherited.items():
        if name in settings.model_fields_set and getattr(settings, name) != value:
            raise RefusedError(
                f"The adapter in {source.adapter} has {name} {value}. Leave out --{name} to train it on."
            )
    return inherited


def load_trainable_model(
    source: ModelSource,
    settings: TrainSettings,
    device: Device,
    precision: Precision,
    empty: bool = False,
    scores: bool = False,
) -> Any:
    """The model on the host, or if `empty` its outline on the meta device. One that `scores` is a reward model.

    Weights that train are fp32, where small updates are not rounded away.
    """
    is_full = settings.adapter == "none"
    model = load_base_model(source, torch.float32 if is_full else precision.dtype, device, empty, scores)
    if scores:
        _prepare_score_layer(model, source, settings.seed)
    if source.adapter and not (empty and is_full):
        model = with_saved_adapter(model, source.adapter, empty)
        model = model.merge_and_unload() if is_full else model
    elif not is_full:
        model = with_new_lora(model, settings)
    if is_full:
        # No text reaches the rest, such as a vision tower.
        model.requires_grad_(False)
        model.get_decoder().requires_grad_()
        (model.score if scores else model.get_output_embeddings()).requires_grad_()
    # Evaluation mode is what turns dropout off; gradients flow all the same.
    return model.eval()


def load_frozen_model(source: ModelSource, device: Device, precision: Precision) -> Any:
    """A language model or a reward model on the host, as it was saved."""
    model = load_base_model(source, precision.dtype, device, scores=source.is_reward_model)
    if source.adapter:
        if source.is_reward_model:
            model.score.float()
        model = with_saved_adapter(model, source.adapter)
    return model.requires_grad_(False).eval()


def with_saved_adapter(model: Any, folder: str, empty: bool = False) -> Any:
    """A language model's adapter also fits the reward model that is made from it."""
    with refusing_unreadable(folder):
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode, config.task_type = False, _task_of(model)
        model = get_peft_model(model, config)
        if empty:
            return model
        own, saved = get_peft_model_state_dict(model), load_peft_weights(folder, device="cpu")
    strangers = [name for name in saved if name not in own or own[name].shape != saved[name].shape]
    if unfit := strangers or [name for name in own if name not in saved and ".score." not in name]:
        raise RefusedError(f"The adapter in {folder} does not fit its base model at {unfit[0]}.")
    set_peft_model_state_dict(model, own | saved)
    return model


def new_value_head(model: Any, seed: int) -> nn.Linear:
    layer = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
    _draw_scalar_layer(layer, seed)
    return layer


def _prepare_score_layer(model: Any, source: ModelSource, seed: int) -> None:
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise RefusedError(f"A {model.config.model_type} model cannot be a reward model: it has no `score` layer.")
    model.score.float()
    if not source.is_reward_model and not model.score.weight.is_meta:
        _draw_scalar_layer(model.score, seed)


def _draw_scalar_layer(layer: nn.Linear, seed: int) -> None:
    """Small, so that first scores are near 0, and not 0, which would leave the backbone without a gradient."""
    nn.init.normal_(layer.weight, std=0.1 * layer.in_features**-0.5, generator=torch.Generator().manual_seed(seed))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def _task_of(model: Any) -> str:
    return "SEQ_CLS" if model.get_output_embeddings() is None else "CAUSAL_LM"


def _linear_layers(model: Any) -> list[str]:
    """The names of the text decoder's linear layers.

    peft's "all-linear" would add a vision tower that no text reaches, routers, and stacks of experts, of which it
    keeps a merged copy for the backward pass.
    """
    # A state-space mixer's kernels read its output weight directly, past any adapter.
    unreachable = {getattr(module, "out_proj", None) for module in model.modules() if hasattr(module, "A_log")}
    wanted = (
        set(model.get_decoder().modules())
        - unreachable
        - {model.get_output_embeddings(), getattr(model, "score", None)}
    )
    return [name for name, module in model.named_modules() if module in wanted and type(module) in (nn.Linear, Conv1D)]


def with_new_lora(model: Any, settings: TrainSettings) -> Any:
    config = LoraConfig(
        task_type=_task_of(model),
        target_modules=_linear_layers(model),
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha == int(settings.alpha) else settings.alpha,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    model = get_peft_model(model, config)
    # peft's own draw is rounded to the frozen weights' dtype, which would make it depend on the precision.
    generator = torch.Generator().manual_seed(settings.seed)
    for name, weight in model.named_parameters():
        if ".lora_A." in name and not weight.is_meta:
            bound = weight[0].numel() ** -0.5
            nn.init.uniform_(weight, -bound, bound, generator=generator)
    return model
