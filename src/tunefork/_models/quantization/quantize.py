"""QLoRA: the frozen linear layers under an adapter are held in NF4."""

from typing import Any

import torch
from peft.tuners import lora
from transformers.pytorch_utils import Conv1D

from tunefork._core.terminal import warn
from tunefork._devices import Capability, Device
from tunefork._models.quantization.linear import Nf4Linear
from tunefork._models.structure import linear_layers

_ADAPTERS_OWN = {"lora_A", "lora_B", "modules_to_save"}


def quantised_layers(model: Any) -> list[str]:
    """The names of the layers that `quantise` takes."""
    return [name for name in linear_layers(model) if _ADAPTERS_OWN.isdisjoint(name.split("."))]


def quantise(model: Any, device: Device) -> None:
    """On the host, for a model that will run on `device`.

    The layers use bitsandbytes only if `run_preflight(..., quantize="nf4")` has seen its probe pass on that device.
    """
    by_bitsandbytes = Capability.BITSANDBYTES in device.proven
    # A module may have several names. Only names are held, so that each whole weight is freed in its turn.
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(id(module), []).append(name)
    for aliases in [names[id(model.get_submodule(name))] for name in quantised_layers(model)]:
        whole = model.get_submodule(aliases[0])
        packed = Nf4Linear(whole.weight, whole.bias, isinstance(whole, Conv1D), by_bitsandbytes)
        for name in aliases:
            model.set_submodule(name, packed)
    for module in model.modules():
        if isinstance(module, lora.Linear) and isinstance(module.base_layer, Nf4Linear):
            _keep_new_dora_neutral(module)
    _warn_of_experts(model)


@torch.no_grad()
def _keep_new_dora_neutral(layer: Any) -> None:
    """Until it trains, B is zero and each magnitude is the length of its row, which rounding has just changed."""
    for name, magnitudes in layer.lora_magnitude_vector.items():
        up = layer.lora_B[name].weight
        if not up.is_meta and not up.any():
            rows = layer.base_layer.weight.T if layer.fan_in_fan_out else layer.base_layer.weight
            magnitudes.weight.copy_(rows.float().norm(dim=1))


def _warn_of_experts(model: Any) -> None:
    weights = model.get_decoder().named_parameters()
    if count := sum(weight.numel() for name, weight in weights if ".experts." in name and weight.ndim == 3):
        warn(f"--quantize nf4 takes linear layers only. The {count:,} weights of this model's experts stay whole.")
