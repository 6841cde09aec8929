"""LoRA, its rank-stabilised form, and DoRA."""

from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners import lora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunefork._config import AdapterSettings
from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._devices import Device
from tunefork._models.loading import temporarily_on
from tunefork._models.structure import has_score_head, linear_layers


def lora_config(model: Any, settings: AdapterSettings, **others: Any) -> LoraConfig:
    return LoraConfig(
        task_type=task_of(model),
        target_modules=target_names(model, settings.targets),
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha == int(settings.alpha) else settings.alpha,
        use_rslora=settings.rslora,
        use_dora=settings.adapter == "dora",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **others,
    )


def with_lora(model: Any, config: LoraConfig, device: Device, seed: int) -> Any:
    # peft would work out DoRA's magnitudes on the host, or on one of the few devices that it knows.
    model = get_peft_model(model, replace(config, use_dora=False))
    # peft's own draw is rounded to the frozen weights' dtype, which would make it depend on the precision.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_A." in name and not weight.is_meta:
            bound = weight[0].numel() ** -0.5
            nn.init.uniform_(weight, -bound, bound, generator=generator)
    if config.use_dora:
        _add_magnitudes(model, device)
    return model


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
    return "SEQ_CLS" if has_score_head(model) else "CAUSAL_LM"


def target_names(model: Any, wanted: list[str] | None) -> list[str]:
    """Those of the `linear_layers` that have one of the `wanted` among the parts of their name; by default all."""
    names = linear_layers(model)
    for word in wanted or []:
        if not any(f".{word}." in f".{name}." for name in names):
            known = sorted({part for name in names for part in name.split(".")[-2:] if not part.isdigit()})
            raise RefusedError(
                f"--targets {word} names no linear layer. This model has {', '.join(known)}.{did_you_mean(word, known)}"
            )
    return [name for name in names if not wanted or any(f".{word}." in f".{name}." for word in wanted)]
