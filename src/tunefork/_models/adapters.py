"""Deciding which weights train. peft does the method and owns the file format."""

from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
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
    source: ModelSource, settings: TrainSettings, device: Device, precision: Precision, empty: bool = False
) -> Any:
    """The model on the host, or if `empty` its outline on the meta device.

    Weights that train are fp32, where small updates are not rounded away.
    """
    is_full = settings.adapter == "none"
    model = load_base_model(source, torch.float32 if is_full else precision.dtype, device, empty)
    if source.adapter and not empty:
        with refusing_unreadable(source.adapter):
            model = PeftModel.from_pretrained(model, source.adapter, is_trainable=True, torch_device="cpu")
        model = model.merge_and_unload() if is_full else model
    elif source.adapter and not is_full:
        config = LoraConfig.from_pretrained(source.adapter)
        config.inference_mode = False
        model = get_peft_model(model, config)
    elif not is_full:
        model = with_new_lora(model, settings)
    if is_full:
        # No text reaches the rest, such as a vision tower.
        model.requires_grad_(False)
        model.get_decoder().requires_grad_()
        model.get_output_embeddings().requires_grad_()
    # Evaluation mode is what turns dropout off; gradients flow all the same.
    return model.eval()


def _linear_layers(model: Any) -> list[str]:
    """The names of the text decoder's linear layers.

    peft's "all-linear" would add a vision tower that no text reaches, routers, and stacks of experts, of which it
    keeps a merged copy for the backward pass.
    """
    # A state-space mixer's kernels read its output weight directly, past any adapter.
    unreachable = {getattr(module, "out_proj", None) for module in model.modules() if hasattr(module, "A_log")}
    wanted = set(model.get_decoder().modules()) - unreachable - {model.get_output_embeddings()}
    return [name for name, module in model.named_modules() if module in wanted and type(module) in (nn.Linear, Conv1D)]


def with_new_lora(model: Any, settings: TrainSettings) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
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
