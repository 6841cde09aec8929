"""Attention over a paged KV cache: the interface of its kernels, and their reference.

A layer's keys, and its values, are (key heads, pages, PAGE, size). Each row has one token's queries, a table of the
pages that hold its sequence, and that sequence's length. Rows that begin alike list the same pages.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tunefork._core.forest import Indices
from tunefork._devices import Device
from tunefork._kernels.attention.base import additive_mask

# The tokens of one page. `native/paged.cpp` has the same number.
PAGE = 16
# It belongs to no row, and fills the tables past their ends.
NULL_PAGE = 0
# Gathering a key costs about as much as this many rows' attention to it.
_GATHER_COST = 4
_LEAST_STATIC_WIDTH = 32
_BLOCK_SIZES = (1, 2, 4, 8, 16, 64, 256)
# The pages of one SDPA call. On a CPU their copy should still be in the cache when it is read.
_PAGES_AT_A_TIME, _PAGES_AT_A_TIME_ON_HOST = 2**14, 96


class PagedAttention:
    """One forward pass's attention. `lay_out` runs on the host, and a graph can capture the rest."""

    def __init__(self, layout: Sequence[Tensor], device: Device) -> None:
        self._layout, self._device = layout, device

    @staticmethod
    def lay_out(tables: Indices, lengths: Indices, device: Device, is_static: bool) -> list[Indices]:
        """From (rows, pages) and (rows,). If it `is_static`, the arrays seldom change their shapes as the rows grow."""
        spare = max(_LEAST_STATIC_WIDTH, 1 << (tables.shape[1] - 1).bit_length()) - tables.shape[1] if is_static else 0
        return [np.pad(tables, ((0, 0), (0, spare))), lengths]

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes and gives (rows, heads, size)."""
        raise NotImplementedError


class GatheredAttention(PagedAttention):
    """Neighbouring rows form a block, whose pages are gathered once, and meet all its queries under a mask."""

    def __init__(self, layout: Sequence[Tensor], device: Device) -> None:
        super().__init__(layout, device)
        self._masks: dict[tuple[int, int | None, int], Tensor] = {}

    @staticmethod
    def lay_out(tables: Indices, lengths: Indices, device: Device, is_static: bool) -> list[Indices]:
        """Two arrays for each SDPA call: the (blocks, pages) to gather, and a reach of (blocks, rows, pages).

        A reach is the tokens from the start of a page to the end of a row, or 0 where the row does not read the page.
        """
        width = tables.shape[1]
        # A page stands in the same column of every table that has it.
        is_new = (tables != NULL_PAGE) & (tables != np.roll(tables, 1, axis=0))
        size = min(_BLOCK_SIZES, key=lambda each: _cost(tables, is_new, each))
        rows = np.minimum(np.arange(-(-len(tables) // size) * size), len(tables) - 1).reshape(-1, size)
        is_new = is_new[rows]
        is_new[:, 0] = tables[rows[:, 0]] != NULL_PAGE
        is_new[rows != np.arange(rows.size).reshape(rows.shape)] = False
        counts = is_new.sum(axis=(1, 2))
        most = _rounded(int(counts.max())) if is_static else int(counts.max())
        # For each block and gathered page: the row that first lists the page, and its column.
        listed = np.argsort(~is_new.reshape(len(rows), -1), axis=1, kind="stable")[:, :most]
        first, column = np.divmod(np.pad(listed, ((0, 0), (0, most - listed.shape[1]))), width)
        pages = np.where(
            np.arange(most) < counts[:, None], tables[np.take_along_axis(rows, first, 1), column], NULL_PAGE
        )
        # A row reads the copy that was listed last, up to its own turn.
        latest = np.maximum.accumulate(np.where(is_new, np.arange(size)[:, None], 0), axis=1)
        is_own = np.take_along_axis(latest, column[:, None], 2) == first[:, None]
        reach = np.where(is_own & (pages != NULL_PAGE)[:, None], lengths[rows][:, :, None] - PAGE * column[:, None], 0)
        at_a_time = max(1, (_PAGES_AT_A_TIME_ON_HOST if device.is_host else _PAGES_AT_A_TIME) // most)
        layout = []
        for start in range(0, len(rows), at_a_time):
            blocks = slice(start, start + at_a_time)
            used = most if is_static else counts[blocks].max()
            layout += [pages[blocks, :used], reach[blocks, :, :used]]
        return layout

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        (rows, heads, _), key_heads, size = query.shape, len(keys), self._layout[1].shape[1]
        if spare := -rows % size:
            query = torch.cat([query, query[-1:].expand(spare, -1, -1)])
        # Query heads that share a key head become further queries of that head.
        sharing = heads // key_heads
        by_block = query.unflatten(0, (-1, size)).unflatten(2, (key_heads, sharing)).transpose(1, 2).flatten(2, 3)
        outputs, calls = [], self._layout[::2]
        for call, (pages, queries) in enumerate(zip(calls, by_block.split(list(map(len, calls))), strict=True)):
            gathered = (each.index_select(1, pages.flatten()) for each in (keys, values))
            key, value = (each.view(key_heads, len(pages), -1, each.shape[3]).transpose(0, 1) for each in gathered)
            if (call, window, sharing) not in self._masks:
                self._masks[call, window, sharing] = self._mask(call, window, sharing, query.dtype)
            outputs.append(self._device.sdpa(queries, key, value, self._masks[call, window, sharing], scale=scale))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.unflatten(2, (size, sharing)).transpose(1, 2).reshape(-1, heads, values.shape[3])[:rows]

    def _mask(self, call: int, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        reach = self._layout[2 * call + 1]
        ago = (reach[..., None] - torch.arange(1, PAGE + 1, device=reach.device)).flatten(2)
        visible = (ago >= 0) & (ago < window) if window else ago >= 0
        visible = visible[:, None, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3).contiguous()
        return visible if self._device.needs_boolean_mask else additive_mask(visible, dtype)


def _cost(tables: Indices, is_new: Indices, size: int) -> int:
    """Of blocks of `size` rows. A block lists its first row's pages, and each that differs from the row before."""
    counts = np.count_nonzero(is_new, axis=1)
    counts[::size] = np.count_nonzero(tables[::size] != NULL_PAGE, axis=1)
    by_block = np.add.reduceat(counts, np.arange(0, len(counts), size))
    return int(by_block.sum()) * (_GATHER_COST + size)


def _rounded(count: int) -> int:
    """Up to one of four sizes in each doubling."""
    unit = 1 << max(2, count.bit_length() - 3)
    return -(-count // unit) * unit
