"""Giving a model its images: their features, from the tower or a cache, and their positions."""

from collections import OrderedDict
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tunefork._core.forest import Forest
from tunefork._core.sequences import Image
from tunefork._data.images.processor import ImageProcessor
from tunefork._devices import Device, upload
from tunefork._models.structure import language_model_of, vision_modules, vision_weights

CACHE_BYTES = 2**29


class _Features(NamedTuple):
    # Each is (the image's tokens, hidden size): for the embeddings, and then for any layers that Qwen3-VL adds to.
    levels: list[Tensor]
    # The family takes the features of several images as one tensor, and not as a list.
    are_joined: bool


class Vision:
    """The model's own forward puts the features in place. It is only spared the tower."""

    def __init__(self, model: Any, processor: ImageProcessor, device: Device) -> None:
        self.processor, self._device = processor, device
        # What holds the tower, the projector and the text decoder, without the head.
        self.body = language_model_of(model).base_model
        self.has_several_axes = hasattr(self.body, "get_rope_index")
        self.trains = any(weight.requires_grad for weight in vision_weights(model))
        if self.trains:
            holder = next(each for each in vision_modules(model).values() if _trained_weights(each))
            self.body.get_input_embeddings().register_forward_hook(partial(_tie_to, holder))
        self._arguments = signature(self.body.forward).parameters.keys()
        # On the host, the least recently used first.
        self._cache: OrderedDict[int, _Features] = OrderedDict()
        self._cached_bytes = 0

    def __call__(self, module: Any, ids: NDArray[Any], **arguments: Any) -> Any:
        """Call `body`, or the whole model, on (batch, tokens) that hold images."""
        images = [image for row in ids for image in self.processor.within(row)]
        features = {image.id: self._features(image) for image in {each.id: each for each in images}.values()}
        arguments["mm_encoder_outputs"] = {"image": _as_output([features[image.id] for image in images])}
        for name in self._arguments & {"token_type_ids", "mm_token_type_ids"}:
            arguments[name] = self._upload((ids < 0).astype(int))
        if self.has_several_axes:
            arguments["image_grid_thw"] = self._upload(np.array([image.grid for image in images]))
        own = self.processor.token_ids(ids)
        with ExitStack() as stack:
            if (is_stray := ids == self.processor.token_id).any():
                # A sampled image token is text. The model must embed it, and not take it for a place to fill.
                true = self._upload(own)
                stack.enter_context(self.body.get_input_embeddings().register_forward_pre_hook(lambda *_: (true,)))
            if self.has_several_axes:
                stack.callback(setattr, self.body, "rope_deltas", None)  # It would shift a later call's positions.
            return module(input_ids=self._upload(np.where(is_stray, 0, own)), **arguments)

    def positions_in(self, forest: Forest) -> NDArray[Any]:
        """The nodes' position ids: (1, nodes), or (axes, 1, nodes)."""
        if not self.has_several_axes:
            return forest.positions[None]
        positions = np.tile(forest.positions, (3, 1))
        for path in forest.paths:
            positions[:, path] = self._positions(forest.tokens[path])
        return positions[:, None]

    def shift_after(self, prompt: NDArray[Any]) -> int:
        """What to add to the index of a later token, to get its position: an image takes fewer than it has tokens."""
        return int(self._positions(prompt).max()) + 1 - len(prompt) if self.has_several_axes else 0

    def _positions(self, ids: NDArray[Any]) -> NDArray[Any]:
        grids = torch.tensor([image.grid for image in self.processor.within(ids)])
        row = torch.from_numpy(ids.astype(np.int64))[None]
        return self.body.get_rope_index(row, (row < 0).long(), image_grid_thw=grids)[0][:, 0].numpy()

    def _features(self, image: Image) -> _Features:
        if self.trains:
            return self._run_tower(image)
        if image.id not in self._cache:
            with torch.no_grad():
                self._cache[image.id] = new = _on(torch.device("cpu"), self._run_tower(image))
            self._cached_bytes += sum(each.nbytes for each in new.levels)
        self._cache.move_to_end(image.id)
        found = self._cache[image.id]
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= sum(each.nbytes for each in self._cache.popitem(last=False)[1].levels)
        return _on(self._device.torch, found)

    def _run_tower(self, image: Image) -> _Features:
        """One image at a time, so that its features never depend on what it came with."""
        taken = signature(self.body.get_image_features).parameters
        pixels = {name: self._upload(each) for name, each in self.processor.pixels(image).items() if name in taken}
        # transformers' Mistral 3 loses an axis if all that it is given makes one token, so it gets that image twice.
        is_doubled = image.tokens == 1 and "image_sizes" in pixels
        pixels = {name: torch.cat([each, each]) if is_doubled else each for name, each in pixels.items()}
        output = self.body.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output[: 1 if is_doubled else None], *(output.get("deepstack_features") or ())]
        return _Features([torch.cat(list(level)) for level in levels], isinstance(output.pooler_output, Tensor))

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return upload(values, self._device.torch)


def _trained_weights(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters(recurse=False) if weight.requires_grad]


def _tie_to(holder: nn.Module, _embedding: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    """Text alone may reach no weight that trains, and every micro-batch needs a backward pass."""
    if not torch.is_grad_enabled():
        return output
    return output + 0 * _trained_weights(holder)[0].flatten()[:1].to(output.dtype)


def _on(place: torch.device, features: _Features) -> _Features:
    return features._replace(levels=[each.to(place) for each in features.levels])


def _as_output(features: list[_Features]) -> Any:
    """As `get_image_features` would give it for all these images."""
    first, *deeper = map(list, zip(*(each.levels for each in features), strict=True))
    output = BaseModelOutputWithPooling(last_hidden_state=first[0])
    output.pooler_output = torch.cat(first)[None] if features[0].are_joined else first
    output.deepstack_features = deeper
    return output
