"""One Triton kernel that tests `j <= i < end[j]` itself, and visits only the tiles in which some pair passes.

It gathers nothing and uses no atomics, so it gives the same bits every time. The backward pass is two launches: one
by tiles of queries, and one by tiles of keys. Scores are kept in base 2, for `exp2`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tunefork._kernels.attention.base import ForestAttention

# Of one tile of keys. With more, a kernel overflows the 64 KB of shared memory that AMD's cards have.
_MAX_TILE_BYTES = 2**14
LAUNCH = {"num_warps": 4, "num_stages": 2}
_LN_2 = tl.constexpr(math.log(2))


@triton.jit
def _addresses(
    nodes: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return (nodes.to(tl.int64) * HEADS + head)[:, None] * SIZE + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _load(
    states: tl.tensor,
    nodes: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A (tile, WIDTH) block of one head of (count, HEADS, SIZE), with zeros past its edges."""
    inside = (nodes < count)[:, None] & (tl.arange(0, WIDTH) < SIZE)[None, :]
    return tl.load(states + _addresses(nodes, head, HEADS, SIZE, WIDTH), mask=inside, other=0.0)


@triton.jit
def _store(
    states: tl.tensor,
    block: tl.tensor,
    nodes: tl.tensor,
    head: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    inside = (nodes < count)[:, None] & (tl.arange(0, WIDTH) < SIZE)[None, :]
    tl.store(states + _addresses(nodes, head, HEADS, SIZE, WIDTH), block.to(states.dtype.element_ty), mask=inside)


@triton.jit
def _sees(
    asking: tl.tensor, seen: tl.tensor, end: tl.tensor, positions: tl.tensor, count: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """`asking` and `seen` are nodes, which broadcast against each other."""
    is_ancestor = (seen <= asking) & (asking < tl.load(end + seen, mask=seen < count, other=0))
    own = tl.load(positions + asking, mask=asking < count, other=0)
    return is_ancestor & (own - tl.load(positions + seen, mask=seen < count, other=0) < window)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    # The default would round fp32 to TF32.
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit(do_not_specialize=["count", "window"])
def forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    tiles: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    key_head, asking = head // (HEADS // KEY_HEADS), tile * TILE + tl.arange(0, TILE)
    queries = _load(query, asking, head, count, HEADS, SIZE, WIDTH)
    # Finite, so that a tile which a query does not see at all adds 0 and not NaN.
    highest = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for place in range(tl.load(starts + tile), tl.load(starts + tile + 1)):
        seen = tl.load(tiles + place) * TILE + tl.arange(0, TILE)
        scores = _dot(queries, tl.trans(_load(key, seen, key_head, count, KEY_HEADS, SIZE, WIDTH))) * scale
        scores = tl.where(_sees(asking[:, None], seen[None, :], end, positions, count, window), scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + _dot(weights, _load(value, seen, key_head, count, KEY_HEADS, SIZE, WIDTH))
        highest = new_highest
    total = tl.where(asking < count, total, 1.0)
    _store(output, mixed / total[:, None], asking, head, count, HEADS, SIZE, WIDTH)
    tl.store(log_totals + head * count + asking, highest + tl.log2(total), mask=asking < count)


@triton.jit(do_not_specialize=["count", "window"])
def query_grad_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    log_totals: tl.tensor,
    mean_grads: tl.tensor,
    query_grad: tl.tensor,
    starts: tl.tensor,
    tiles: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """It also leaves `mean_grads` for the keys' kernel: the weights' gradients, averaged by the weights."""
    tile, head = tl.program_id(0), tl.program_id(1)
    key_head, asking = head // (HEADS // KEY_HEADS), tile * TILE + tl.arange(0, TILE)
    queries = _load(query, asking, head, count, HEADS, SIZE, WIDTH)
    grads = _load(grad, asking, head, count, HEADS, SIZE, WIDTH)
    means = tl.sum(grads.to(tl.float32) * _load(output, asking, head, count, HEADS, SIZE, WIDTH).to(tl.float32), 1)
    tl.store(mean_grads + head * count + asking, means, mask=asking < count)
    logs = tl.load(log_totals + head * count + asking, mask=asking < count, other=0.0)
    total = tl.zeros([TILE, WIDTH], tl.float32)
    for place in range(tl.load(starts + tile), tl.load(starts + tile + 1)):
        seen = tl.load(tiles + place) * TILE + tl.arange(0, TILE)
        keys = _load(key, seen, key_head, count, KEY_HEADS, SIZE, WIDTH)
        sees = _sees(asking[:, None], seen[None, :], end, positions, count, window)
        weights = tl.exp2(tl.where(sees, _dot(queries, tl.trans(keys)) * scale - logs[:, None], -float("inf")))
        weight_grads = _dot(grads, tl.trans(_load(value, seen, key_head, count, KEY_HEADS, SIZE, WIDTH)))
        total += _dot(weights * (weight_grads - means[:, None]), keys)
    _store(query_grad, total * (scale * _LN_2), asking, head, count, HEADS, SIZE, WIDTH)


@triton.jit(do_not_specialize=["count", "window"])
def key_grad_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    log_totals: tl.tensor,
    mean_grads: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    starts: tl.tensor,
    tiles: tl.tensor,
    end: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Here the weights are (keys, queries)."""
    tile, key_head = tl.program_id(0), tl.program_id(1)
    seen = tile * TILE + tl.arange(0, TILE)
    keys = _load(key, seen, key_head, count, KEY_HEADS, SIZE, WIDTH)
    values = _load(value, seen, key_head, count, KEY_HEADS, SIZE, WIDTH)
    key_total = tl.zeros([TILE, WIDTH], tl.float32)
    value_total = tl.zeros([TILE, WIDTH], tl.float32)
    for head in range(key_head * (HEADS // KEY_HEADS), (key_head + 1) * (HEADS // KEY_HEADS)):
        for place in range(tl.load(starts + tile), tl.load(starts + tile + 1)):
            asking = tl.load(tiles + place) * TILE + tl.arange(0, TILE)
            queries = _load(query, asking, head, count, HEADS, SIZE, WIDTH)
            grads = _load(grad, asking, head, count, HEADS, SIZE, WIDTH)
            logs = tl.load(log_totals + head * count + asking, mask=asking < count, other=0.0)
            means = tl.load(mean_grads + head * count + asking, mask=asking < count, other=0.0)
            sees = _sees(asking[None, :], seen[:, None], end, positions, count, window)
            weights = tl.exp2(tl.where(sees, _dot(keys, tl.trans(queries)) * scale - logs[None, :], -float("inf")))
            value_total += _dot(weights, grads)
            key_total += _dot(weights * (_dot(values, tl.trans(grads)) - means[None, :]), queries)
    _store(key_grad, key_total * (scale * _LN_2), seen, key_head, count, KEY_HEADS, SIZE, WIDTH)
    _store(value_grad, value_total, seen, key_head, count, KEY_HEADS, SIZE, WIDTH)


def constants(heads: int, key_heads: int, size: int, dtype: torch.dtype) -> dict[str, int]:
    """What the kernels are compiled for."""
    width = max(16, triton.next_power_of_2(size))
    tile = max(16, min(64, _MAX_TILE_BYTES // (width * dtype.itemsize)))
    return {"HEADS": heads, "KEY_HEADS": key_heads, "SIZE": size, "WIDTH": width, "TILE": tile}


@dataclass(frozen=True)
class _Tiling:
    """The kernels' arguments from `starts` to `window`, for going by tiles of queries and by tiles of keys."""

    by_queries: tuple[Any, ...]
    by_keys: tuple[Any, ...]


class TritonAttention(ForestAttention):
    def _lay_out(self, window: int | None, dtype: torch.dtype) -> tuple[int | None, dict[int, _Tiling]]:
        """The tile's size follows from the heads', so each tiling is made when a layer first needs it."""
        return window, {}

    def _attend(self, layout: tuple[int | None, dict[int, _Tiling]], scale: float, *states: Tensor) -> Tensor:
        (window, tilings), (query, key, value) = layout, states
        if value.shape != key.shape:
            raise ValueError("its values are not as wide as its keys")
        sizes = constants(query.shape[1], key.shape[1], query.shape[2], query.dtype)
        if (tile := sizes["TILE"]) not in tilings:
            tilings[tile] = self._tiling(tile, window)
        return _Kernels.apply(tilings[tile], sizes, scale * math.log2(math.e), *(each.contiguous() for each in states))

    def _tiling(self, tile: int, window: int | None) -> _Tiling:
        forest, in_use = self._forest, self._tiles_in_use(tile, window)
        rule = self._upload(forest.end).int(), self._upload(forest.positions).int(), len(forest), window or len(forest)
        return _Tiling((*self._lists(in_use), *rule), (*self._lists(in_use.T), *rule))

    def _lists(self, in_use: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """Where each row's list of tiles starts, and all the lists."""
        return self._upload(np.cumsum([0, *in_use.sum(1)])).int(), self._upload(in_use.nonzero()[1]).int()


class _Kernels(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiling: _Tiling, sizes: dict[str, int], scale: float, *states: Tensor) -> Tensor:
        count, heads, _ = states[0].shape
        output, log_totals = torch.empty_like(states[0]), states[0].new_empty(heads, count, dtype=torch.float32)
        grid = triton.cdiv(count, sizes["TILE"]), heads
        forward_kernel[grid](*states, output, log_totals, *tiling.by_queries, scale, **sizes, **LAUNCH)
        ctx.tiling, ctx.sizes, ctx.scale = tiling, sizes, scale
        ctx.save_for_backward(*states, output, log_totals)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *states, output, log_totals = ctx.saved_tensors
        tiling, sizes, tiles = ctx.tiling, ctx.sizes, triton.cdiv(len(grad), ctx.sizes["TILE"])
        given = grad.contiguous(), log_totals, torch.empty_like(log_totals)
        query_grad, key_grad, value_grad = map(torch.empty_like, states)
        query_grad_kernel[tiles, sizes["HEADS"]](
            *states, output, *given, query_grad, *tiling.by_queries, ctx.scale, **sizes, **LAUNCH
        )
        key_grad_kernel[tiles, sizes["KEY_HEADS"]](
            *states, *given, key_grad, value_grad, *tiling.by_keys, ctx.scale, **sizes, **LAUNCH
        )
        return None, None, None, query_grad, key_grad, value_grad
