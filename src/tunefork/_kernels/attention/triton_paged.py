"""Decoding attention in Triton. It reads the pages in place, and splits each row's keys among several programs.

A few long rows would otherwise leave most of the device idle. A second launch joins the splits in a fixed order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tunefork._kernels.attention.paged import PAGE, PagedAttention

# Enough programs for the largest devices.
_PROGRAMS, _MAX_SPLITS = 1024, 32
# Of one tile of keys, which must fit the 64 KB of shared memory that a T4 and AMD's cards have.
_MAX_TILE_BYTES = 2**14
# The least that `tl.dot` takes along each axis.
_LEAST = 16
LAUNCH = {"num_warps": 4, "num_stages": 2}


@triton.jit
def _load(
    states: tl.tensor, vectors: tl.tensor, exists: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    across = tl.arange(0, WIDTH)[None, :]
    return tl.load(states + vectors[:, None] * SIZE + across, mask=exists[:, None] & (across < SIZE), other=0.0)


@triton.jit(do_not_specialize=["width", "pages", "window"])
def split_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mixed_out: tl.tensor,
    totals_out: tl.tensor,
    tables: tl.tensor,
    lengths: tl.tensor,
    width: tl.tensor,
    pages: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    """For one row, key head and split: each query's attention to the split, and log2 of its sum of weights."""
    row, key_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    is_query = tl.arange(0, QUERIES) < SHARING
    heads = (row * tl.num_programs(1) + key_head) * SHARING + tl.arange(0, QUERIES)
    queries = _load(query, heads, is_query, SIZE, WIDTH)
    length = tl.load(lengths + row).to(tl.int32)
    oldest = tl.maximum(length - window, 0)
    share = tl.cdiv(tl.cdiv(length - oldest, tl.num_programs(2)), TILE) * TILE
    start = oldest + split * share
    stop = tl.minimum(start + share, length)
    # Finite, so that a split with no keys gets a weight of 0 and not NaN.
    highest = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, VALUE_WIDTH], tl.float32)
    for first in range(start, stop, TILE):
        seen = first + tl.arange(0, TILE)
        exists = seen < stop
        page = tl.load(tables + row * width + seen // PAGE, mask=exists, other=0)
        entries = (key_head * pages + page) * PAGE + seen % PAGE
        scores = tl.dot(queries, tl.trans(_load(keys, entries, exists, SIZE, WIDTH)), input_precision="ieee") * scale
        scores = tl.where(exists[None, :], scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        tile = _load(values, entries, exists, VALUE_SIZE, VALUE_WIDTH)
        mixed = mixed * kept[:, None] + tl.dot(weights.to(tile.dtype), tile, input_precision="ieee")
        highest, total = new_highest, total * kept + tl.sum(weights, 1)
    # The highest score alone has a weight of 1, so this changes only a split with no keys.
    total = tl.maximum(total, 1.0)
    places, across = heads * tl.num_programs(2) + split, tl.arange(0, VALUE_WIDTH)[None, :]
    tl.store(totals_out + places, highest + tl.log2(total), mask=is_query)
    is_inside = is_query[:, None] & (across < VALUE_SIZE)
    tl.store(mixed_out + places[:, None] * VALUE_SIZE + across, mixed / total[:, None], mask=is_inside)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    mixed: tl.tensor,
    totals: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """For one query head of one row."""
    head, exists = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS) < splits
    places, across = head * splits + tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_WIDTH)
    own = tl.load(totals + places, mask=exists, other=-float("inf"))
    weights = tl.exp2(own - tl.max(own, 0))
    joined = tl.sum(_load(mixed, places, exists, VALUE_SIZE, VALUE_WIDTH) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * VALUE_SIZE + across, joined.to(output.dtype.element_ty), mask=across < VALUE_SIZE)


def constants(sharing: int, size: int, value_size: int, dtype: torch.dtype) -> tuple[dict[str, int], dict[str, int]]:
    """Of `split_kernel`, and of `join_kernel`."""
    queries, width, value_width = (max(_LEAST, triton.next_power_of_2(each)) for each in (sharing, size, value_size))
    tile = min(64, max(_LEAST, _MAX_TILE_BYTES // (max(width, value_width) * dtype.itemsize)))
    both = {"VALUE_SIZE": value_size, "VALUE_WIDTH": value_width}
    own = {"SHARING": sharing, "QUERIES": queries, "SIZE": size, "WIDTH": width, "TILE": tile, "PAGE": PAGE}
    return own | both, {"MAX_SPLITS": _MAX_SPLITS} | both


class TritonPagedAttention(PagedAttention):
    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        (rows, heads, size), (key_heads, pages, _, value_size) = query.shape, values.shape
        tables, lengths = self._layout
        to_split, to_join = constants(heads // key_heads, size, value_size, query.dtype)
        longest = min(tables.shape[1] * PAGE, window or tables.shape[1] * PAGE)
        splits = min(_MAX_SPLITS, -(-_PROGRAMS // (rows * key_heads)), -(-longest // to_split["TILE"]))
        mixed = query.new_empty(rows, heads, splits, value_size, dtype=torch.float32)
        totals, output = mixed.new_empty(rows, heads, splits), query.new_empty(rows, heads, value_size)
        arrays = query.contiguous(), keys, values, mixed, totals, tables, lengths
        numbers = tables.shape[1], pages, longest, scale * math.log2(math.e)
        split_kernel[rows, key_heads, splits](*arrays, *numbers, **to_split, **LAUNCH)
        join_kernel[(rows * heads,)](mixed, totals, output, splits, **to_join, **LAUNCH)
        return output
