"""A forest's attention for a model whose image tokens see all of their image, as Gemma 3's do."""

import numpy as np
import torch
from torch import Tensor

from tunefork._core.forest import Forest
from tunefork._devices import Device, upload
from tunefork._kernels.attention.base import ForestAttention, additive_mask


class BidirectionalImages(ForestAttention):
    """Any causal kernel does the work, and each image's own rows are then worked out again."""

    def __init__(self, causal: ForestAttention, forest: Forest, device: Device) -> None:
        super().__init__(forest, device, span=0)
        self._causal = causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        images = super().__call__(query, key, value, scale, window)
        nodes = self._layouts[window, value.dtype][0]
        return self._causal(query, key, value, scale, window).index_copy(1, nodes, images)

    def _lay_out(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, list[tuple[slice, Tensor, Tensor]]]:
        forest, blocks = self._forest, []
        own = np.flatnonzero(forest.tokens < 0)
        # No sequence ends or branches inside an image, so its nodes lie side by side.
        for nodes in np.split(own, np.flatnonzero((np.diff(own) > 1) | (np.diff(forest.positions[own]) != 1)) + 1):
            keys = self._keys_of(nodes[0], nodes[-1] + 1, window)
            ago = forest.positions[nodes, None] - forest.positions[keys]
            visible = upload(ago < (window or len(forest)), self._device.torch)[None, None]
            mask = visible if self._device.needs_boolean_mask else additive_mask(visible, dtype)
            blocks.append((slice(nodes[0], nodes[-1] + 1), self._upload(keys), mask))
        return self._upload(own), blocks

    def _attend(
        self, layout: tuple[Tensor, list[tuple[slice, Tensor, Tensor]]], scale: float, *states: Tensor
    ) -> Tensor:
        query, outputs = states[0], []
        for nodes, visible, mask in layout[1]:
            sharing = query.shape[1] // states[1].shape[1]
            seen = (each.index_select(0, visible).repeat_interleave(sharing, dim=1) for each in states[1:])
            queries, keys, values = (each.transpose(0, 1)[None] for each in (query[nodes], *seen))
            outputs.append(self._device.sdpa(queries, keys, values, mask, scale=scale)[0].transpose(0, 1))
        return torch.cat(outputs)
