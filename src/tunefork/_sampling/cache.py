"""A key-value cache that holds each prompt once for its group, and the attention over it.

Each group has a lane: its prompt, padded on the left, then for each step one entry for each seat. A sample keeps its
seat. All the queries of a lane meet its keys in one SDPA call, in which a mask hides the other seats. That computes
pairs in vain, but reads each entry once, and reading is what decoding waits for.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunefork._devices import Device, upload
from tunefork._forest import Indices

# The pairs computed in vain grow with the seats, so a larger group takes several lanes.
MOST_SEATS = 16


class GroupCache:
    def __init__(self, prompt_lengths: Sequence[int], sizes: Sequence[int], most_steps: int, device: Device) -> None:
        self._device = device
        self._most_steps = most_steps
        self._steps = 0
        self.prompt_width = max(prompt_lengths)
        self._padding = self.prompt_width - np.array(prompt_lengths)
        # For each layer: keys and values, each (lanes, heads, entries, size).
        self._layers: list[list[Tensor]] = []
        # Where each row sits.
        self._lanes: Indices = np.repeat(np.arange(len(sizes)), sizes)
        self._seats: Indices = np.concatenate([np.arange(size) for size in sizes])
        self._arrange(max(sizes))
        self._seat_rows()

    def store_prompts(self, layer: int, lanes: slice, nodes: Tensor, key: Tensor, value: Tensor) -> None:
        """`nodes` says, lane after lane, where in the flat `key` and `value` each entry of the prompt part is."""
        if layer == len(self._layers):
            entries = self._entries(self._most_steps)
            shapes = [(len(self._padding), part.shape[1], entries, part.shape[3]) for part in (key, value)]
            self._layers.append([value.new_empty(shape) for shape in shapes])
        for held, part in zip(self._layers[layer], (key, value), strict=True):
            by_lane = part[0].index_select(1, nodes).unflatten(1, (-1, self.prompt_width))
            held[lanes, :, : self.prompt_width] = by_lane.transpose(0, 1)

    def keep(self, rows: Indices) -> None:
        """The other rows' seats stay empty, until half of all are and the cache is worth packing."""
        self._lanes, self._seats = self._lanes[rows], self._seats[rows]
        sizes = np.bincount(self._lanes)
        if 2 * np.count_nonzero(sizes) * sizes.max() <= len(self._padding) * self._width:
            self._pack()
        self._seat_rows()

    def begin_step(self) -> None:
        self._steps += 1
        self._next_layer = count()
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """One layer's part of a step. Takes (1, heads, rows, size) and gives (1, rows, heads, size)."""
        keys, values = self._layers[next(self._next_layer)]
        start, stop = self._entries(self._steps - 1), self._entries(self._steps)
        keys[:, :, start:stop] = self._seated(key)
        values[:, :, start:stop] = self._seated(value)
        # Query heads that share a key head become further queries of that head.
        heads, key_heads = query.shape[1], key.shape[1]
        sharing = heads // key_heads
        if (heads, key_heads) not in self._orders:
            self._orders[heads, key_heads] = self._order(heads, key_heads)
        there, back = self._orders[heads, key_heads]
        queries = _gathered(query.to(value.dtype), there).view(len(keys), -1, key_heads, query.shape[3]).transpose(1, 2)
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = self._mask(window, sharing, value.dtype)
        output = functional.scaled_dot_product_attention(
            queries, keys[:, :, :stop], values[:, :, :stop], self._masks[window, sharing], scale=scale
        )
        return _gathered(output, back).view(1, -1, heads, value.shape[3])

    @property
    def _is_full(self) -> bool:
        return len(self._lanes) == len(self._padding) * self._width

    def _entries(self, steps: int) -> int:
        return self.prompt_width + steps * self._width

    def _arrange(self, width: int) -> None:
        """Work out what each seat sees, with this many seats in a lane."""
        self._width = width
        steps, owners = np.divmod(np.arange(self._most_steps * width), width)
        self._times = self._tensor(np.concatenate([np.arange(self.prompt_width), self.prompt_width + steps]))
        owner = self._tensor(np.concatenate([np.full(self.prompt_width, -1), owners]))
        is_own = (owner < 0) | (owner == self._tensor(np.arange(width))[:, None])
        self._visible = is_own & (self._times >= self._tensor(self._padding)[:, None, None])

    def _pack(self) -> None:
        old_lanes, firsts, lanes = np.unique(self._lanes, return_index=True, return_inverse=True)
        seats = np.arange(len(lanes)) - firsts[lanes]
        old_seats = np.zeros((len(old_lanes), seats.max() + 1), dtype=np.int64)
        old_seats[lanes, seats] = self._seats
        written = self._entries(0) + np.arange(self._steps)[:, None] * self._width + old_seats[:, None]
        prompts = np.tile(np.arange(self.prompt_width), (len(old_lanes), 1))
        entries = self._tensor(np.concatenate([prompts, written.reshape(len(old_lanes), -1)], axis=1))
        kept_lanes = self._tensor(old_lanes)[:, None]
        self._padding = self._padding[old_lanes]
        self._lanes, self._seats = lanes, seats
        self._arrange(old_seats.shape[1])
        for layer in self._layers:
            for part, held in enumerate(layer):
                packed = held.new_empty(len(old_lanes), held.shape[1], self._entries(self._most_steps), held.shape[3])
                packed[:, :, : entries.shape[1]] = held[kept_lanes, :, entries].transpose(1, 2)
                layer[part] = packed

    def _seat_rows(self) -> None:
        """An empty seat repeats the first row, so one gather fills all seats. No other seat sees what it writes."""
        self._places = self._lanes * self._width + self._seats
        self._sitters = np.zeros(len(self._padding) * self._width, dtype=np.int64)
        self._sitters[self._places] = np.arange(len(self._places))
        self._sitters_on_device = None if self._is_full else self._tensor(self._sitters)
        self._orders: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def _order(self, heads: int, key_heads: int) -> tuple[Tensor, Tensor]:
        """Gathers from (rows, key heads, sharing) to (lanes and seats, sharing, key heads), and back."""
        by_row, by_seat = (np.arange(heads).reshape(shape).T.ravel() for shape in [(key_heads, -1), (-1, key_heads)])
        there, back = self._sitters[:, None] * heads + by_row, self._places[:, None] * heads + by_seat
        return self._tensor(there.ravel()), self._tensor(back.ravel())

    def _seated(self, states: Tensor) -> Tensor:
        """From (1, heads, rows, size) to (lanes, heads, seats, size)."""
        rows = states[0].transpose(0, 1)
        if self._sitters_on_device is not None:
            rows = rows.contiguous().index_select(0, self._sitters_on_device)
        return rows.unflatten(0, (-1, self._width)).transpose(1, 2)

    def _mask(self, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        stop = self._entries(self._steps)
        visible = self._visible[:, :, :stop]
        if window:
            visible = visible & (self._times[:stop] >= self.prompt_width + self._steps - window)
        visible = visible[:, None, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3).contiguous()
        if self._device.needs_boolean_mask:
            return visible
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def _tensor(self, indices: Indices) -> Tensor:
        return upload(indices, self._device.torch)


def _gathered(states: Tensor, order: Tensor) -> Tensor:
    """Vectors of (batch, heads, tokens, size), numbered token by token, which is how they usually lie in memory."""
    return states.transpose(1, 2).reshape(-1, states.shape[3]).index_select(0, order)
