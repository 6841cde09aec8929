"""Merging an adapter into its model, which stays in host memory and goes to the device one layer at a time."""

import warnings
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from tunefork._core.private_api import clear_merge_cache
from tunefork._devices import Cpu, Device
from tunefork._models.moving import temporarily_on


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
