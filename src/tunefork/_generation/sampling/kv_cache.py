"""A KV cache that holds each prompt once for its group of samples, and the attention over it.

A layer's keys, and its values, are (groups, key heads, entries, head size). A group's entries are its prompt, padded
on the left, and then one entry for each slot at each step:

    | padding, prompt | step 1: slot 0, slot 1, ... | step 2: slot 0, slot 1, ... |

A sample keeps its slot. All of a group's queries meet its keys in one SDPA call, in which a mask hides the other
slots. That computes pairs in vain, but reads each entry once, and reading is what decoding waits for.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunefork._core.forest import Indices
from tunefork._devices import Device, upload

# The pairs computed in vain grow with the slots, so a larger group is cut into several.
MAX_GROUP_SLOTS = 16


class KvCache:
    def __init__(self, prompt_lengths: Sequence[int], sizes: Sequence[int], most_steps: int, device: Device) -> None:
        self._device = device
        self._most_steps = most_steps
        self._steps = 0
        self.prompt_width = max(prompt_lengths)
        self._padding = self.prompt_width - np.array(prompt_lengths)
        # For each layer: keys and values, each (groups, heads, entries, size).
        self._layers: list[list[Tensor]] = []
        # Each row's group, and its slot in that group.
        self._groups: Indices = np.repeat(np.arange(len(sizes)), sizes)
        self._slots: Indices = np.concatenate([np.arange(size) for size in sizes])
        self._arrange(max(sizes))
        self._assign_slots()

    def store_prompts(self, layer: int, groups: slice, nodes: Tensor, key: Tensor, value: Tensor) -> None:
        """`nodes` says, group after group, where in the flat `key` and `value` each entry of the prompt part is."""
        if layer == len(self._layers):
            entries = self._entries(self._most_steps)
            shapes = [(len(self._padding), part.shape[1], entries, part.shape[3]) for part in (key, value)]
            self._layers.append([value.new_empty(shape) for shape in shapes])
        for held, part in zip(self._layers[layer], (key, value), strict=True):
            by_group = part[0].index_select(1, nodes).unflatten(1, (-1, self.prompt_width))
            held[groups, :, : self.prompt_width] = by_group.transpose(0, 1)

    def keep(self, rows: Indices) -> None:
        """The other rows' slots stay empty, until half of all are and the cache is worth packing."""
        self._groups, self._slots = self._groups[rows], self._slots[rows]
        sizes = np.bincount(self._groups)
        if 2 * np.count_nonzero(sizes) * sizes.max() <= len(self._padding) * self._slots_per_group:
            self._pack()
        self._assign_slots()

    def begin_step(self) -> None:
        self._steps += 1
        self._next_layer = count()
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """One layer's part of a step. Takes (1, heads, rows, size) and gives (1, rows, heads, size)."""
        keys, values = self._layers[next(self._next_layer)]
        start, stop = self._entries(self._steps - 1), self._entries(self._steps)
        keys[:, :, start:stop] = self._by_slot(key)
        values[:, :, start:stop] = self._by_slot(value)
        # Query heads that share a key head become further queries of that head.
        heads, key_heads = query.shape[1], key.shape[1]
        sharing = heads // key_heads
        if (heads, key_heads) not in self._orders:
            self._orders[heads, key_heads] = self._order(heads, key_heads)
        there, back = self._orders[heads, key_heads]
        # (groups, key heads, slots * sharing, size)
        queries = _gathered(query.to(value.dtype), there).view(len(keys), -1, key_heads, query.shape[3]).transpose(1, 2)
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = self._mask(window, sharing, value.dtype)
        output = functional.scaled_dot_product_attention(
            queries, keys[:, :, :stop], values[:, :, :stop], self._masks[window, sharing], scale=scale
        )
        return _gathered(output, back).view(1, -1, heads, value.shape[3])

    @property
    def _is_full(self) -> bool:
        return len(self._groups) == len(self._padding) * self._slots_per_group

    def _entries(self, steps: int) -> int:
        return self.prompt_width + steps * self._slots_per_group

    def _arrange(self, width: int) -> None:
        """Work out what each slot sees, with this many slots in a group."""
        self._slots_per_group = width
        steps, owners = np.divmod(np.arange(self._most_steps * width), width)
        self._times = self._upload(np.concatenate([np.arange(self.prompt_width), self.prompt_width + steps]))
        owner = self._upload(np.concatenate([np.full(self.prompt_width, -1), owners]))
        is_own = (owner < 0) | (owner == self._upload(np.arange(width))[:, None])
        # (groups, slots, entries)
        self._visible = is_own & (self._times >= self._upload(self._padding)[:, None, None])

    def _pack(self) -> None:
        """Copy the cache into a smaller one, without the finished groups and with no more slots than are needed."""
        old_groups, firsts, groups = np.unique(self._groups, return_index=True, return_inverse=True)
        slots = np.arange(len(groups)) - firsts[groups]
        old_slots = np.zeros((len(old_groups), slots.max() + 1), dtype=np.int64)
        old_slots[groups, slots] = self._slots
        written = self._entries(0) + np.arange(self._steps)[:, None] * self._slots_per_group + old_slots[:, None]
        prompts = np.tile(np.arange(self.prompt_width), (len(old_groups), 1))
        entries = self._upload(np.concatenate([prompts, written.reshape(len(old_groups), -1)], axis=1))
        kept_groups = self._upload(old_groups)[:, None]
        self._padding = self._padding[old_groups]
        self._groups, self._slots = groups, slots
        self._arrange(old_slots.shape[1])
        for layer in self._layers:
            for part, held in enumerate(layer):
                packed = held.new_empty(len(old_groups), held.shape[1], self._entries(self._most_steps), held.shape[3])
                packed[:, :, : entries.shape[1]] = held[kept_groups, :, entries].transpose(1, 2)
                layer[part] = packed

    def _assign_slots(self) -> None:
        """An empty slot repeats the first row, so one gather fills all slots. No other slot sees what it writes."""
        self._places = self._groups * self._slots_per_group + self._slots
        self._row_of_slot = np.zeros(len(self._padding) * self._slots_per_group, dtype=np.int64)
        self._row_of_slot[self._places] = np.arange(len(self._places))
        self._row_of_slot_on_device = None if self._is_full else self._upload(self._row_of_slot)
        self._orders: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def _order(self, heads: int, key_heads: int) -> tuple[Tensor, Tensor]:
        """Gathers from (rows, key heads, sharing) to (groups and slots, sharing, key heads), and back."""
        by_row, by_slot = (np.arange(heads).reshape(shape).T.ravel() for shape in [(key_heads, -1), (-1, key_heads)])
        there, back = self._row_of_slot[:, None] * heads + by_row, self._places[:, None] * heads + by_slot
        return self._upload(there.ravel()), self._upload(back.ravel())

    def _by_slot(self, states: Tensor) -> Tensor:
        """From (1, heads, rows, size) to (groups, heads, slots, size)."""
        rows = states[0].transpose(0, 1)
        if self._row_of_slot_on_device is not None:
            rows = rows.contiguous().index_select(0, self._row_of_slot_on_device)
        return rows.unflatten(0, (-1, self._slots_per_group)).transpose(1, 2)

    def _mask(self, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        stop = self._entries(self._steps)
        visible = self._visible[:, :, :stop]
        if window:
            visible = visible & (self._times[:stop] >= self.prompt_width + self._steps - window)
        # (groups, 1, slots * sharing, entries), to match the queries.
        visible = visible[:, None, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3).contiguous()
        if self._device.needs_boolean_mask:
            return visible
        return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)

    def _upload(self, indices: Indices) -> Tensor:
        return upload(indices, self._device.torch)


def _gathered(states: Tensor, order: Tensor) -> Tensor:
    """Vectors of (batch, heads, tokens, size), numbered token by token, which is how they usually lie in memory."""
    return states.transpose(1, 2).reshape(-1, states.shape[3]).index_select(0, order)
