"""What every kernel for a forest's attention shares: its interface, and finding which nodes see which."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunefork._core.forest import Forest, Indices
from tunefork._devices import Device, upload

# Of the nodes. The memory plan has this much to spare for gathered keys.
_MAX_KEPT_KEY_RATIO = 1.25


class ForestAttention:
    """One micro-batch's attention. All layers with the same window share a layout."""

    def __init__(self, forest: Forest, device: Device, span: int) -> None:
        """Short sequences may share one masked block of up to `span` nodes."""
        self._span = span
        self._forest = forest
        self._device = device
        self._layouts: dict[tuple[int | None, torch.dtype], Any] = {}

    @property
    def has_seen_window(self) -> bool:
        return any(window for window, _ in self._layouts)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Takes (1, heads, nodes, size) and gives (1, nodes, heads, size), as transformers does."""
        dtype = value.dtype
        if (window, dtype) not in self._layouts:
            self._layouts[window, dtype] = self._lay_out(window, dtype)
        # Rotary embeddings can leave queries and keys in fp32 beside half-precision values.
        by_node = (each.squeeze(0).transpose(0, 1).to(dtype) for each in (query, key, value))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        return self._attend(self._layouts[window, dtype], scale, *by_node)[None]

    def _lay_out(self, window: int | None, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def _attend(self, layout: Any, scale: float, *states: Tensor) -> Tensor:
        """The queries, keys and values, and the result, are each (nodes, its heads, size)."""
        raise NotImplementedError

    def _merged_runs(self, span: int) -> Iterator[tuple[int, int, bool]]:
        """Neighbouring runs of at most `span` nodes in all: their start and stop, and whether it is one run."""
        start, stop = self._forest.runs[0]
        is_one = True
        for first, last in self._forest.runs[1:]:
            if last - start > span:
                yield start, stop, is_one
                start = first
            stop, is_one = last, start == first
        yield start, stop, is_one

    def _keys_of(self, start: int, stop: int, window: int | None) -> Indices:
        """All that a stretch of nodes can see: the ancestors of its first node, and itself."""
        forest = self._forest
        seen = forest.ancestors(start)
        if window:
            seen = seen[forest.positions[seen] > forest.positions[start:stop].min() - window]
        return np.concatenate([seen, np.arange(start, stop)])

    def _visible(self, queries: Indices, keys: Indices, window: int | None) -> Tensor:
        """(queries, keys), from the nodes of each."""
        forest, asking = self._forest, self._upload(queries)[:, None]
        visible = (self._upload(keys) <= asking) & (asking < self._upload(forest.end[keys]))
        if window:
            oldest = self._upload(forest.positions[queries] - window)[:, None]
            visible &= self._upload(forest.positions[keys]) > oldest
        return visible

    def _tiles_in_use(self, size: int, window: int | None) -> NDArray[np.bool_]:
        """(query tiles, key tiles), with the nodes cut every `size`: False where no query sees any key."""
        forest = self._forest
        starts = np.arange(0, len(forest), size)
        in_use = (starts <= starts[:, None]) & (np.maximum.reduceat(forest.end, starts) > starts[:, None])
        if window:
            lowest = np.minimum.reduceat(forest.positions, starts)
            in_use &= np.maximum.reduceat(forest.positions, starts) > lowest[:, None] - window
        return in_use

    def _keeping_no_copies(self, gathered_keys: int, attend: Callable[..., Tensor], *states: Tensor) -> Tensor:
        """A prefix is gathered for each branch under it. Where those copies add up, the backward pass remakes them."""
        if gathered_keys <= _MAX_KEPT_KEY_RATIO * len(self._forest) or not torch.is_grad_enabled():
            return attend(*states)
        return checkpoint(attend, *states, use_reentrant=False, preserve_rng_state=False)

    def _upload(self, indices: Indices) -> Tensor:
        return upload(indices, self._device.torch)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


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
