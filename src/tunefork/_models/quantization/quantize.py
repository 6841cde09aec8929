"""QLoRA: the frozen linear layers and experts under an adapter are held in NF4."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tunefork._devices import Capability, Device
from tunefork._models.quantization.modules import Nf4Linear, Nf4Stack, forward_with_whole_stacks
from tunefork._models.structure import expert_stacks, linear_layers, outermost_experts

_ADAPTERS_OWN = {"lora_A", "lora_B", "modules_to_save"}


def quantised_layers(model: Any, legacy: bool = False) -> list[str]:
    """The names of the layers that `quantise` takes."""
    return [name for name in linear_layers(model, legacy) if _ADAPTERS_OWN.isdisjoint(name.split("."))]


def quantise(model: Any, device: Device, legacy: bool = False, inside: nn.Module | None = None) -> None:
    """On the host, for a model that will run on `device`. It takes what is not yet quantised `inside` a module.

    The layers use bitsandbytes only if the preflight has seen its probe pass on that device.
    """
    by_bitsandbytes = Capability.BITSANDBYTES in device.proven
    wanted = set(map(id, (inside or model).modules()))
    # A module may have several names. Only names are held, so that each whole weight is freed in its turn.
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(id(module), []).append(name)
    for key in [id(model.get_submodule(name)) for name in quantised_layers(model, legacy)]:
        if key in wanted:
            whole = model.get_submodule(names[key][0])
            packed = Nf4Linear(whole.weight, whole.bias, isinstance(whole, Conv1D), by_bitsandbytes)
            for name in names[key]:
                model.set_submodule(name, packed)
    for outer, experts in [] if legacy else outermost_experts(inside or model):
        stacks = {
            name: Nf4Stack(getattr(experts, name), by_bitsandbytes) for _, name in expert_stacks(experts).values()
        }
        for name, stack in stacks.items():
            delattr(experts, name)
            experts.register_buffer(name, torch.zeros(1, device=stack.codes.device), persistent=False)
        if stacks:
            experts.nf4_stacks = nn.ModuleDict(stacks)
            outer.forward = partial(forward_with_whole_stacks, outer, experts)
