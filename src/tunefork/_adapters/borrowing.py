"""Ephemeral offload: a model stays in host memory, and borrows the accelerator for one layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from tunefork._devices import Cpu, Device
from tunefork._models.loading import move_to


@contextmanager
def borrowing(device: Device, layer: nn.Module) -> Iterator[None]:
    """The layer comes back with whatever it gained meanwhile. It must share no weight with another."""
    if device.is_host or any(weight.is_meta for weight in layer.parameters()):
        yield
        return
    try:
        move_to(layer, device)
        yield
    finally:
        move_to(layer, Cpu())


def merged(model: Any, device: Device) -> Any:
    """The transformers model inside a peft model, with the adapter added into its weights."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    # These two may be tied, and what is merged into them is too little to be worth the journey.
    staying = {module for end in ends if end is not None for module in end.modules()}
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and layer not in staying:
            with borrowing(device, layer):
                layer.merge()
    for layer in staying:
        if isinstance(layer, BaseTunerLayer) and not layer.merged:
            layer.merge()
    return model.unload()
