"""The weights of a model that is still training, as a plain model would hold them, a layer at a time.

Each layer is copied to the host, and peft merges the copy. The model itself, sharded or in NF4, is only read.
"""

from collections.abc import Callable, Collection, Iterator
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from tunefork._devices import Cpu, Device
from tunefork._models.adapters.lora import merge_layers
from tunefork._models.expert_parallel import share_of
from tunefork._models.nf4 import Nf4Linear
from tunefork._models.structure import decoder_layers
from tunefork._models.token_rows import without_rows

# A prime, so that the noise does not repeat from row to row.
_VALUES_AT_ONCE = 1_000_003


class GatheredPart(NamedTuple):
    """A decoder layer, or with no prefix what is outside the layers. It has whole weights, on the host."""

    prefix: str
    module: nn.Module


def gathered_parts(model: Any, gather: Callable[[Tensor], Tensor]) -> Iterator[GatheredPart]:
    """`model` is the transformers model. `gather` gives a whole tensor on the host, and may be a collective."""
    layers = set(decoder_layers(model))
    yield GatheredPart("", _copied(model, gather, {}, without=layers))
    for name, module in model.named_modules():
        if module in layers:
            yield GatheredPart(f"{name}.", _copied(module, gather, {}))


def _copied(
    module: nn.Module, gather: Callable[[Tensor], Tensor], copies: dict[Any, Any], without: Collection[nn.Module] = ()
) -> Any:
    """Not `deepcopy`, which would follow the fast paths and FSDP's hooks to the whole model. Ties are kept."""
    if module in copies:
        return copies[module]
    twin = copies[module] = object.__new__(type(module))
    # A method that was replaced on the instance is bound to the original.
    own = {name: each for name, each in vars(module).items() if not callable(getattr(type(module), name, None))}
    vars(twin).update({name: copy(each) if isinstance(each, dict | list | set) else each for name, each in own.items()})
    for name, child in module.named_modules(remove_duplicate=False):
        if name and "." not in name:
            twin.register_module(name, None if child in without else _copied(child, gather, copies, without))
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        if weight not in copies:
            copies[weight] = nn.Parameter(gather(weight), weight.requires_grad)
        twin.register_parameter(name, copies[weight])
    for name, buffer in module.named_buffers(recurse=False):
        setattr(twin, name, gather(buffer))
    return twin


@torch.no_grad()
def merged_weights(part: GatheredPart, dtype: torch.dtype, device: Device) -> dict[str, Tensor]:
    """The part's state dict, with a tied weight in it once. The matrices that training changes are in `dtype`."""
    module = part.module
    _replace_modules(module, _dequantised)
    for weight in _in_adapter_layers(module):
        # Merging writes in place, and on a CPU the gathered weight is the model's own memory.
        weight.data = weight.data.to(torch.float32, copy=True)
    merge_layers(module, device if part.prefix else Cpu())
    adapted = _in_adapter_layers(module)  # Anew, since a journey to the device replaces them.
    _replace_modules(module, _unwrapped)
    weights, seen = {}, set()
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor not in seen:
            seen.add(tensor)
            if tensor.ndim > 1 and tensor in adapted:
                tensor = rounded_without_bias(tensor, dtype)
            elif tensor.ndim > 1 and tensor.requires_grad:
                tensor = tensor.to(dtype)  # As the model's own passes round it.
            weights[part.prefix + name] = tensor.detach()
    return weights


def _in_adapter_layers(module: nn.Module) -> set[nn.Parameter]:
    return {weight for each in module.modules() if isinstance(each, BaseTunerLayer) for weight in each.parameters()}


def _replace_modules(module: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
    for name, child in list(module.named_children()):
        module.register_module(name, new := replacement(child))
        _replace_modules(new, replacement)


def _dequantised(module: Any) -> nn.Module:
    """A QLoRA adapter has learned to suit the rounded weights, so those are what it is merged into."""
    if isinstance(module, Nf4Linear):
        plain: Any = nn.Module()
        plain.weight, plain.bias = nn.Parameter(module.weight, requires_grad=False), module.bias
        return plain
    if stacks := dict(module.named_children()).get("nf4_stacks"):
        share = share_of(module)
        for name, stack in stacks.named_children():
            stack.shape = (stack.shape[0] * (share.group.size if share else 1), *stack.shape[1:])
            setattr(module, name, nn.Parameter(stack.dequantised(stack.dtype), requires_grad=False))
        del module.nf4_stacks
    return module


def _unwrapped(module: Any) -> nn.Module:
    if isinstance(module, ModulesToSaveWrapper):
        return module.modules_to_save[module.active_adapters[0]]
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else without_rows(module)


def rounded_without_bias(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """From fp32, up or down by chance, so that each value is right on average. The noise is always the same.

    A young adapter moves most weights by less than half a step of bf16, so the nearest value would be the base's.
    """
    if dtype == torch.float32:
        return weight
    limits, rounded = torch.finfo(dtype), torch.empty(weight.shape, dtype=dtype)
    for values, out in zip(*(each.flatten().split(_VALUES_AT_ONCE) for each in (weight, rounded)), strict=True):
        power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        step = power_of_two.clamp_(min=max(limits.tiny, 2.0**-100)).mul_(limits.eps)
        out.copy_((values / step).add_(_noise()[: len(values)]).floor_().mul_(step))
    return rounded


@cache
def _noise() -> Tensor:
    """In [0, 1), and coarse enough that adding it to a whole number of steps is exact."""
    return torch.randint(2**12, (_VALUES_AT_ONCE,), generator=torch.Generator().manual_seed(0)) / 2**12
