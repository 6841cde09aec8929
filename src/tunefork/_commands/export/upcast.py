"""fp32 arithmetic on a model that is held in half precision. Only one of its blocks is upcast at a time."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tunefork._devices import Device, return_freed_memory
from tunefork._models.adapters.merging import merge_layers, merged

# From a weight to the fp32 values that it stands for.
Upcast = Callable[[Tensor], Tensor]


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The decoder's layers, and those of any other stack."""
    if isinstance(module, nn.ModuleList):
        yield from module
    else:
        for child in module.children():
            yield from blocks(child)


def upcast_all_but_matrices_in_blocks(model: nn.Module) -> None:
    """For good, so that the whole modules and rows that an adapter brings are not rounded as they load."""
    narrow = {weight for block in blocks(model) for weight in block.parameters() if weight.ndim > 1}
    _convert([weight for weight in model.parameters() if weight not in narrow], Tensor.float)


@contextmanager
def computing_in_fp32(model: nn.Module, upcast: Upcast) -> Iterator[None]:
    """The weights are afterwards as they were."""
    held = {weight: weight.data for weight in model.parameters()}

    def enter(block: nn.Module, *_: Any) -> None:
        _convert(list(block.parameters()), upcast)

    def leave(module: nn.Module, *_: Any) -> None:
        _convert(list(module.parameters()), held.__getitem__)

    with ExitStack() as stack, torch.no_grad():
        stack.callback(leave, model)
        _convert(_outside_blocks(model), upcast)
        for block in blocks(model):
            stack.enter_context(block.register_forward_pre_hook(enter))
            stack.enter_context(block.register_forward_hook(leave))
        yield


@torch.no_grad()
def merged_as(dtype: torch.dtype, model: Any, upcast: Upcast, device: Device) -> Any:
    """The plain transformers model. Each sum is formed in fp32, and rounded to `dtype` once."""
    _convert(_outside_blocks(model), upcast)
    for block in blocks(model):
        before = {name: weight.data for name, weight in block.named_parameters()}
        _convert(list(block.parameters()), upcast)
        merge_layers(block, device)
        for name, weight in block.named_parameters():
            # The old values may be pages of a mapped file, which would stay in memory beside new ones.
            if before[name].dtype == dtype:
                weight.data = before[name].copy_(weight)
        _convert(list(block.parameters()), lambda weight: weight.to(dtype))
    if hasattr(model, "peft_config"):
        model = merged(model, device)
    _convert(list(model.parameters()), lambda weight: weight.to(dtype))
    return model


def _outside_blocks(model: nn.Module) -> list[nn.Parameter]:
    inside = {weight for block in blocks(model) for weight in block.parameters()}
    return [weight for weight in model.parameters() if weight not in inside]


def _convert(weights: Collection[nn.Parameter], values: Callable[[nn.Parameter], Tensor]) -> None:
    """Each weight stays the same object, so ties hold."""
    for weight in weights:
        if weight.is_floating_point():
            weight.data = values(weight).data
    return_freed_memory()  # What each block frees would add up to more than the model.
