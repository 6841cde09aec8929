"""The reference: the forest is cut into blocks, and each is one small SDPA call over the keys that it can see."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tunefork._core.forest import Indices
from tunefork._devices import Capability
from tunefork._kernels.attention.base import ForestAttention, additive_mask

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


class SdpaAttention(ForestAttention):
    def _attend(self, layout: _Layout, scale: float, *states: Tensor) -> Tensor:
        return self._keeping_no_copies(sum(layout.key_counts), partial(self._attend_blocks, layout, scale), *states)

    def _attend_blocks(self, layout: _Layout, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = _blocks_of(query, layout.queries, layout.query_counts)
        keys, values = (_blocks_of(each, layout.keys, layout.key_counts) for each in (key, value))
        outputs = [self._attend_block(*each, scale) for each in zip(queries, keys, values, layout.masks, strict=True)]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if layout.results is None else output.index_select(0, layout.results)

    def _attend_block(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        sharing = query.shape[1] // key.shape[1]
        if sharing > 1 and not self._device.attends_with_grouped_keys:
            key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
        output = self._device.sdpa(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
        )
        return output.squeeze(0).transpose(0, 1)

    def _lay_out(self, window: int | None, dtype: torch.dtype) -> _Layout:
        queries, keys, masks, is_result = [], [], [], []
        for start, stop, is_causal in self._cut_blocks(window):
            own = np.arange(start, stop)
            keys.append(self._keys_of(start, stop, window))
            # The causal flag needs a square, so the ancestors ask too, and their results are dropped.
            queries.append(keys[-1] if is_causal else own)
            is_result.append(queries[-1] >= start)
            masks.append(None if is_causal else self._mask(own, keys[-1], window, dtype))
        gathers_queries = sum(map(len, queries)) > len(self._forest)
        return _Layout(
            queries=self._upload(np.concatenate(queries)) if gathers_queries else None,
            keys=self._upload(np.concatenate(keys)) if sum(map(len, keys)) > len(self._forest) else None,
            results=self._upload(np.flatnonzero(np.concatenate(is_result))) if gathers_queries else None,
            query_counts=[len(block) for block in queries],
            key_counts=[len(block) for block in keys],
            masks=masks,
        )

    def _cut_blocks(self, window: int | None) -> Iterator[tuple[int, int, bool]]:
        """Each block's start and stop, and whether the causal flag can stand in for its mask."""
        trusts_flag = not self._device.lacks(Capability.CAUSAL_FLAG)
        for start, stop, is_one_run in self._merged_runs(self._span):
            depth = int(self._forest.positions[start])
            within_window = not window or depth + stop - start <= window
            if is_one_run and depth < stop - start and within_window and trusts_flag:
                yield start, stop, True
            else:
                for first in range(start, stop, _LONGEST_MASKED_BLOCK):
                    yield first, min(first + _LONGEST_MASKED_BLOCK, stop), False

    def _mask(self, queries: Indices, keys: Indices, window: int | None, dtype: torch.dtype) -> Tensor:
        visible = self._visible(queries, keys, window)[None, None]
        # SDPA would convert a boolean mask itself, and keep one copy for each layer.
        return visible if self._device.needs_boolean_mask else additive_mask(visible, dtype)


def _blocks_of(states: Tensor, nodes: Tensor | None, counts: list[int]) -> list[Tensor]:
    """From (nodes, heads, size) to (1, heads, count, size) for each block."""
    # One gather and one split: a slice for each block would cost a full-sized gradient for each.
    if nodes is not None:
        states = states.index_select(0, nodes)
    return [block[None].transpose(1, 2) for block in (states.split(counts) if len(counts) > 1 else [states])]


class BidirectionalAttention(SdpaAttention):
    """For an encoder, whose forest has one run for each sequence. A node sees its whole sequence, or a window of it."""

    def _cut_blocks(self, window: int | None) -> Iterator[tuple[int, int, bool]]:
        return ((start, stop, False) for start, stop, _ in self._merged_runs(self._span))

    def _visible(self, queries: Indices, keys: Indices, window: int | None) -> Tensor:
        forest = self._forest
        visible = self._upload(forest.end[queries])[:, None] == self._upload(forest.end[keys])
        return visible & ((self._upload(queries)[:, None] - self._upload(keys)).abs() < window) if window else visible
