"""Tiles of batched products. The backward pass forms each softmax again, so memory stays linear on any device.

The query heads that share a key head are stacked as rows, so a tile's queries are (key heads, nodes * sharing, size).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunefork._core.private_api import softmax_backward
from tunefork._kernels.attention.base import ForestAttention, additive_mask

_QUERIES = 128


@dataclass(frozen=True)
class _Tile:
    queries: slice
    # A slice where they lie side by side.
    keys: slice | Tensor
    # (queries, 1, the last few keys). Every query sees the keys before those.
    mask: Tensor

    def keys_in(self, states: Tensor) -> Tensor:
        return states[:, self.keys] if isinstance(self.keys, slice) else states.index_select(1, self.keys)

    def rows_in(self, states: Tensor) -> Tensor:
        return states[:, self.queries].flatten(1, 2)

    def probabilities(self, rows: Tensor, keys: Tensor) -> Tensor:
        scores = torch.bmm(rows, keys.mT)
        scores.unflatten(1, (len(self.mask), -1))[..., -self.mask.shape[2] :].add_(self.mask)
        return scores.softmax(dim=-1, dtype=scores.dtype)  # Without the dtype, autocast would upcast them.

    def add_to(self, total: Tensor, grad: Tensor) -> None:
        if isinstance(self.keys, slice):
            total[:, self.keys].add_(grad)
        else:
            total.index_add_(1, self.keys, grad.float())


class TiledAttention(ForestAttention):
    def _lay_out(self, window: int | None, dtype: torch.dtype) -> list[_Tile]:
        tiles = []
        for first, last, _ in self._merged_runs(_QUERIES):
            size = -(-(last - first) // -(-(last - first) // _QUERIES))
            for start in range(first, last, size):
                tiles.append(self._tile(start, min(start + size, last), window, dtype))
        return tiles

    def _tile(self, start: int, stop: int, window: int | None, dtype: torch.dtype) -> _Tile:
        forest, keys = self._forest, self._keys_of(start, stop, window)
        is_seen_by_all = (keys < start) & (forest.end[keys] >= stop)
        if window:
            is_seen_by_all &= forest.positions[keys] > forest.positions[start:stop].max() - window
        visible = self._visible(np.arange(start, stop), keys[is_seen_by_all.argmin() :], window)
        is_slice = keys[0] + len(keys) == stop
        where = slice(int(keys[0]), stop) if is_slice else self._upload(keys)
        return _Tile(slice(start, stop), where, additive_mask(visible, dtype)[:, None])

    def _attend(self, layout: list[_Tile], scale: float, *states: Tensor) -> Tensor:
        return _Tiles.apply(layout, scale, *states)


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: list[_Tile], scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key_heads = key.shape[1]
        queries = _by_key_head(query, key_heads)
        queries = torch.mul(queries, scale, out=queries.new_empty(queries.shape))
        keys, values = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        if keys.dtype != torch.float32:
            # The scores are rounded before the softmax, which ignores an offset that all keys share, as from a bias.
            keys = keys - keys.mean(1, keepdim=True)
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for tile in tiles:
            weights = tile.probabilities(tile.rows_in(queries), tile.keys_in(keys))
            _write(output, tile, torch.bmm(weights, tile.keys_in(values)))
        ctx.tiles, ctx.scale = tiles, scale
        ctx.save_for_backward(queries, keys, values)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values = ctx.saved_tensors
        grads = _by_key_head(grad, len(keys)).contiguous()
        query_grad = grad.new_empty(*grad.shape[:2], queries.shape[3])
        key_grad, value_grad = (torch.zeros_like(each, dtype=torch.float32) for each in (keys, values))
        for tile in ctx.tiles:
            rows, row_grads, own_keys = tile.rows_in(queries), tile.rows_in(grads), tile.keys_in(keys)
            weights = tile.probabilities(rows, own_keys)
            tile.add_to(value_grad, torch.bmm(weights.mT, row_grads))
            score_grads = softmax_backward(torch.bmm(row_grads, tile.keys_in(values).mT), weights)
            tile.add_to(key_grad, torch.bmm(score_grads.mT, rows))
            _write(query_grad, tile, torch.bmm(score_grads, own_keys))
        return None, None, query_grad.mul_(ctx.scale), key_grad.transpose(0, 1), value_grad.transpose(0, 1)


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    """A view of (nodes, heads, size) as (key heads, nodes, sharing, size)."""
    return states.unflatten(1, (key_heads, -1)).transpose(0, 1)


def _write(states: Tensor, tile: _Tile, rows: Tensor) -> None:
    place = _by_key_head(states[tile.queries], len(rows))
    place.copy_(rows.view(place.shape))
