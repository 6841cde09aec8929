"""Attention over a prefix forest. `_models/fast/attention.py` plugs it into transformers.

The forest's nodes are cut into blocks. A block's queries need only the block itself and the ancestors
of its first node, so each block is one small SDPA call and unrelated sequences cost nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunefork._core.forest import Forest, Indices
from tunefork._devices import Capability, Device, upload

# Masked pairs are computed and thrown away, so a long masked run is cut into blocks of this many queries.
_LONGEST_MASKED_BLOCK = 1024


@dataclass(frozen=True)
class _Layout:
    # Nodes to gather, block after block; None where they are simply all the nodes.
    queries: Tensor | None
    keys: Tensor | None
    # Where each node's own result is among the blocks' outputs.
    results: Tensor | None
    query_counts: list[int]
    key_counts: list[int]
    # None stands for a plain causal block.
    masks: list[Tensor | None]


class ForestAttention:
    """One micro-batch's attention. All layers with the same window share a layout."""

    def __init__(self, forest: Forest, device: Device, span: int) -> None:
        self._span = span
        self._forest = forest
        self._device = device
        self._layouts: dict[int | None, _Layout] = {}

    @property
    def has_seen_window(self) -> bool:
        return any(self._layouts)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Takes (1, heads, nodes, size) and gives (1, nodes, heads, size), as transformers does."""
        if window not in self._layouts:
            self._layouts[window] = self._lay_out(window, value.dtype)
        layout = self._layouts[window]
        # Rotary embeddings can leave queries and keys in fp32 beside half-precision values.
        queries = _blocks_of(query.to(value.dtype), layout.queries, layout.query_counts)
        keys = _blocks_of(key.to(value.dtype), layout.keys, layout.key_counts)
        values = _blocks_of(value, layout.keys, layout.key_counts)
        outputs = [self._attend(*block, scale) for block in zip(queries, keys, values, layout.masks, strict=True)]
        output = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        return output if layout.results is None else output.index_select(1, layout.results)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        sharing = query.shape[1] // key.shape[1]
        if sharing > 1 and not self._device.attends_with_grouped_keys:
            key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        ).transpose(1, 2)

    def _lay_out(self, window: int | None, dtype: torch.dtype) -> _Layout:
        forest = self._forest
        queries, keys, masks, is_result = [], [], [], []
        for start, stop, is_causal in self._cut_blocks(window):
            own = np.arange(start, stop)
            seen = forest.ancestors(start)
            if window:
                seen = seen[forest.positions[seen] > forest.positions[own].min() - window]
            keys.append(np.concatenate([seen, own]))
            # The causal flag needs a square, so the ancestors ask too, and their results are dropped.
            queries.append(keys[-1] if is_causal else own)
            is_result.append(queries[-1] >= start)
            masks.append(None if is_causal else self._mask(own, keys[-1], window, dtype))
        gathers_queries = sum(map(len, queries)) > len(forest)
        return _Layout(
            queries=self._upload(np.concatenate(queries)) if gathers_queries else None,
            keys=self._upload(np.concatenate(keys)) if sum(map(len, keys)) > len(forest) else None,
            results=self._upload(np.flatnonzero(np.concatenate(is_result))) if gathers_queries else None,
            query_counts=[len(block) for block in queries],
            key_counts=[len(block) for block in keys],
            masks=masks,
        )

    def _cut_blocks(self, window: int | None) -> Iterator[tuple[int, int, bool]]:
        """Each block's start and stop, and whether the causal flag can stand in for its mask."""
        merged: list[list[tuple[int, int]]] = []
        for run in self._forest.runs:
            if merged and run[1] - merged[-1][0][0] <= self._span:
                merged[-1].append(run)
            else:
                merged.append([run])
        trusts_flag = not self._device.lacks(Capability.CAUSAL_FLAG)
        for runs in merged:
            start, stop = runs[0][0], runs[-1][1]
            depth = int(self._forest.positions[start])
            within_window = not window or depth + stop - start <= window
            if len(runs) == 1 and depth < stop - start and within_window and trusts_flag:
                yield start, stop, True
            else:
                for first in range(start, stop, _LONGEST_MASKED_BLOCK):
                    yield first, min(first + _LONGEST_MASKED_BLOCK, stop), False

    def _mask(self, queries: Indices, keys: Indices, window: int | None, dtype: torch.dtype) -> Tensor:
        """(1, 1, queries, keys), from the nodes of each."""
        forest, asking = self._forest, self._upload(queries)[:, None]
        visible = (self._upload(keys) <= asking) & (asking < self._upload(forest.end[keys]))
        if window:
            oldest = self._upload(forest.positions[queries] - window)[:, None]
            visible &= self._upload(forest.positions[keys]) > oldest
        if self._device.needs_boolean_mask:
            return visible[None, None]
        # SDPA would convert a boolean mask itself, and keep one copy for each layer.
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)[None, None]

    def _upload(self, indices: Indices) -> Tensor:
        return upload(indices, self._device.torch)


def _blocks_of(states: Tensor, nodes: Tensor | None, counts: list[int]) -> list[Tensor]:
    """From (1, heads, nodes, size) to (1, heads, count, size) for each block."""
    # One gather and one split: a slice for each block would cost a full-sized gradient for each.
    by_node = states.transpose(1, 2)
    if nodes is not None:
        by_node = by_node.index_select(1, nodes)
    return [block.transpose(1, 2) for block in (by_node.split(counts, dim=1) if len(counts) > 1 else [by_node])]
