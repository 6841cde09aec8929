"""A KV cache that holds each prompt once for its group of samples, and the attention over it.

A layer's keys, and its values, are (groups, key heads, entries, head size). A group's entries are its prompt, padded
on the left, and then one entry for each slot at each step:

    | padding, prompt | step 1: slot 0, slot 1, ... | step 2: slot 0, slot 1, ... |

A sample keeps its slot. All of a group's queries meet its keys in one SDPA call, in which a mask hides the other
slots. That computes pairs in vain, but reads each entry once, and reading is what decoding waits for.

Each group counts its own steps, so a new one can take the place of one that has finished. The cache grows with the
steps, so a high limit on them takes no memory.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from tunefork._core.forest import Indices
from tunefork._devices import Device, upload
from tunefork._kernels.attention.base import additive_mask

# The pairs computed in vain grow with the slots, so a larger group is cut into several.
MAX_GROUP_SLOTS = 16
# Attention's length grows by this many steps at a time. A graph must be captured anew for each length.
_STEPS_AT_A_TIME, _STATIC_STEPS_AT_A_TIME = 8, 64
# The cache grows by this share of its entries at a time, since each growth copies it.
_SHARE_TO_GROW = 0.125
# The cache is packed once only this share of its slots is in use. A CPU pays more for reading the empty ones,
# but a static cache waits there too, since packing ends its graph.
_SHARE_TO_PACK, _SHARE_TO_PACK_ON_HOST = 0.5, 0.85
# Groups come longest first, so on a CPU, where a call costs little, a few at a time skip most of their padding.
_GROUPS_AT_A_TIME_ON_HOST = 16


@dataclass(frozen=True, eq=False)
class KeptStates:
    """The keys and values of a finished sample, which a later prompt that begins with its `ids` need not compute."""

    ids: np.ndarray
    # For each layer: keys and values, each (heads, tokens, size).
    layers: list[list[Tensor]]
    rope_regime: Hashable

    def length_shared_with(self, prompt: np.ndarray) -> int:
        """A prompt's last token must go through the model in any case."""
        most = min(len(self.ids), len(prompt) - 1)
        return int(np.append(self.ids[:most] == prompt[:most], False).argmin())


class KvCache:
    """Its rows are the unfinished samples. If it `is_static`, every slot goes through the model, empty or not, and a
    step's kernels read the same memory for as long as `shape` stays the same.
    """

    def __init__(
        self, groups: int, slots: int, prompt_width: int, most_steps: int, device: Device, is_static: bool
    ) -> None:
        self.prompt_width = prompt_width
        self._most_steps, self._device, self._is_static = most_steps, device, is_static
        # For each layer: keys and values, each (groups, heads, entries, size).
        self._layers: list[list[Tensor]] = []
        # Each row's group, and its slot in that group.
        self._groups, self._slots = np.zeros((2, 0), dtype=np.int64)
        self._arrange(np.zeros((4, groups), dtype=np.int64), slots)
        self._held_steps = self._steps_to_hold()

    @property
    def shape(self) -> tuple[int, int, int]:
        """The groups, the slots of each, and the entries that the next step attends to."""
        return len(self._steps), self._slots_per_group, self._entries(self._attended_steps)

    @property
    def _attended_steps(self) -> int:
        unit = _STATIC_STEPS_AT_A_TIME if self._is_static else _STEPS_AT_A_TIME
        return min(self._most_steps, (int(self._steps.max()) // unit + 1) * unit)

    @property
    def free_groups(self) -> Indices:
        return np.flatnonzero(self._is_live == 0)

    def add(self, prompt_lengths: Sequence[int], sizes: Sequence[int], shifts: Sequence[int]) -> Indices:
        """Gives new groups a free place each, and returns those. Their rows come after the others.

        A shift is how far the position that follows a prompt lies from its length.
        """
        groups = self.free_groups[: len(sizes)]
        self._padding[groups] = self.prompt_width - np.array(prompt_lengths)
        self._first_positions[groups] = np.add(prompt_lengths, shifts)
        self._groups = np.concatenate([self._groups, np.repeat(groups, sizes)])
        self._slots = np.concatenate([self._slots, *map(np.arange, sizes)])
        self._assign_slots()
        return groups

    def store_prompts(self, layer: int, groups: Tensor, nodes: Tensor, key: Tensor, value: Tensor) -> None:
        """`nodes` says, group after group, where in the flat `key` and `value` each entry of the prompt part is."""
        if layer == len(self._layers):
            self._layers.append([self._allocate(part, value.dtype) for part in (key, value)])
        for held, part in zip(self._layers[layer], (key, value), strict=True):
            by_group = part[0].index_select(1, nodes).unflatten(1, (-1, self.prompt_width)).transpose(0, 1)
            held[:, :, : self.prompt_width].index_copy_(0, groups, by_group.to(held.dtype))

    def store_prompt(self, layer: int, group: int, key: Tensor, value: Tensor) -> None:
        """One group's, each (heads, tokens, size)."""
        if layer == len(self._layers):
            self._layers.append([self._allocate(part[None], value.dtype) for part in (key, value)])
        for held, part in zip(self._layers[layer], (key, value), strict=True):
            held[group, :, self.prompt_width - part.shape[1] : self.prompt_width] = part

    def copy_of(self, row: int, steps: int) -> list[list[Tensor]]:
        """A row's prompt and its first `steps` tokens, as `KeptStates.layers`."""
        group = int(self._groups[row])
        own = self.prompt_width + np.arange(steps) * self._slots_per_group + self._slots[row]
        entries = self._upload(np.concatenate([np.arange(self._padding[group], self.prompt_width), own]))
        return [[held[group].index_select(1, entries) for held in layer] for layer in self._layers]

    def keep(self, rows: Indices, may_pack: bool) -> None:
        """The other rows' slots stay empty, until so many are that the cache is worth packing."""
        self._groups, self._slots = self._groups[rows], self._slots[rows]
        sizes = np.bincount(self._groups, minlength=1)
        share = _SHARE_TO_PACK_ON_HOST if self._changes_shape_freely else _SHARE_TO_PACK
        if may_pack and 0 < np.count_nonzero(sizes) * sizes.max() <= share * len(self._steps) * self._slots_per_group:
            self._pack()
        self._assign_slots()

    def begin_step(self) -> Tensor:
        """Gives the position of each row that goes through the model. It may be called again for the same step."""
        self._next_layer, self._stop = count(), self.shape[2]
        self._calls = self._groups_and_entries()
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._writes: dict[int, Tensor] = {}
        _, steps, _, first_positions = self._counts_on_device
        return (first_positions + steps).index_select(0, self._running[0])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """One layer's part of a step. Takes (1, heads, rows, size) and gives (1, rows, heads, size)."""
        keys, values = self._layers[next(self._next_layer)]
        heads, key_heads = query.shape[1], key.shape[1]
        if key_heads not in self._writes:
            self._writes[key_heads] = self._entries_to_write(key_heads)
        for held, part in ((keys, key), (values, value)):
            held.flatten(0, 2).index_copy_(0, self._writes[key_heads], _vectors(part).to(held.dtype))
        # Query heads that share a key head become further queries of that head.
        sharing = heads // key_heads
        if (heads, key_heads) not in self._orders:
            self._orders[heads, key_heads] = self._order(heads, key_heads)
        there, back = self._orders[heads, key_heads]
        # (groups, key heads, slots * sharing, size)
        queries = _vectors(query.to(value.dtype)).index_select(0, there)
        queries = queries.view(len(keys), -1, key_heads, query.shape[3]).transpose(1, 2)
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = self._mask(window, sharing, value.dtype)
        mask, sdpa = self._masks[window, sharing], partial(self._device.sdpa, scale=scale)
        outputs = [
            sdpa(queries[some], keys[some, :, seen], values[some, :, seen], mask[some, :, :, seen])
            for some, seen in self._calls
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return _vectors(output).index_select(0, back).view(1, -1, heads, value.shape[3])

    def end_step(self) -> None:
        self._steps += self._is_live
        self._counts_on_device[1].add_(self._counts_on_device[2])
        if self._attended_steps > self._held_steps:  # `shape` has changed too, so no graph reads the old memory.
            self._held_steps = self._steps_to_hold()
            self._move(lambda held: held)

    def _steps_to_hold(self) -> int:
        spare = int(_SHARE_TO_GROW * self._entries(self._attended_steps) / self._slots_per_group)
        return min(self._most_steps, self._attended_steps + spare)

    def _move(self, kept_of: Callable[[Tensor], Tensor]) -> None:
        """Into new tensors of the present sizes, one at a time."""
        for layer in self._layers:
            for part, held in enumerate(layer):
                kept, layer[part] = kept_of(held), self._allocate(held, held.dtype)
                layer[part][:, :, : kept.shape[2]] = kept

    @property
    def _changes_shape_freely(self) -> bool:
        return self._device.is_host and not self._is_static

    def _groups_and_entries(self) -> list[tuple[slice, slice]]:
        """Of each SDPA call of a layer."""
        if not self._changes_shape_freely:
            return [(slice(None), slice(self._stop))]
        size = _GROUPS_AT_A_TIME_ON_HOST
        runs = (slice(first, first + size) for first in range(0, len(self._steps), size))
        return [(run, slice(int(self._padding[run].min()), self._stop)) for run in runs]

    def _entries(self, steps: int) -> int:
        return self.prompt_width + steps * self._slots_per_group

    def _allocate(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        # A mask does not hide a NaN, so what is not yet written must be zeros.
        shape = len(self._steps), like.shape[1], self._entries(self._held_steps), like.shape[3]
        return like.new_zeros(shape, dtype=dtype)

    def _arrange(self, counts: Indices, width: int) -> None:
        """`counts` has, for each group, its padding, its steps, whether it has rows, and its first step's position.

        A group has `width` slots.
        """
        self._counts, self._slots_per_group = counts, width
        self._padding, self._steps, self._is_live, self._first_positions = counts
        self._counts_on_device = self._upload(counts)
        steps, owners = np.divmod(np.arange(self._most_steps * width), width)
        self._times = self._upload(np.concatenate([np.arange(self.prompt_width), self.prompt_width + steps]))
        owner = self._upload(np.concatenate([np.full(self.prompt_width, -1), owners]))
        self._is_own = (owner < 0) | (owner == self._upload(np.arange(width))[:, None])  # (slots, entries)
        if self._is_static:
            self._run_slots(np.arange(counts.shape[1] * width))

    def _pack(self) -> None:
        """Copy the cache into a smaller one, without the finished groups and with no more slots than are needed."""
        # A group's rows lie side by side.
        old_groups, firsts, groups = np.unique(self._groups, return_index=True, return_inverse=True)
        slots = np.arange(len(groups)) - firsts[groups]
        old_slots = np.zeros((len(old_groups), slots.max() + 1), dtype=np.int64)
        old_slots[groups, slots] = self._slots
        steps = np.arange(self._steps[old_groups].max())
        written = self.prompt_width + steps[:, None] * self._slots_per_group + old_slots[:, None]
        prompts = np.tile(np.arange(self.prompt_width), (len(old_groups), 1))
        entries = self._upload(np.concatenate([prompts, written.reshape(len(old_groups), -1)], axis=1))
        kept_groups = self._upload(old_groups)[:, None]
        self._groups, self._slots = groups, slots
        self._arrange(self._counts[:, old_groups].copy(), old_slots.shape[1])
        self._held_steps = self._steps_to_hold()
        self._move(lambda held: held[kept_groups, :, entries].transpose(1, 2))

    def _assign_slots(self) -> None:
        self._is_live[:] = np.isin(np.arange(len(self._steps)), self._groups)
        self._steps *= self._is_live
        self._counts_on_device.copy_(self._upload(self._counts))
        places = self._groups * self._slots_per_group + self._slots
        if self._is_static:
            self.slots_of_rows = self._upload(places)
        else:
            self._run_slots(places)

    def _run_slots(self, places: Indices) -> None:
        """These slots go through the model. Any other repeats the first one's queries, and its results are dropped."""
        self._places = places
        self._running = self._upload(np.stack(np.divmod(places, self._slots_per_group)))
        self._orders: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def _order(self, heads: int, key_heads: int) -> tuple[Tensor, Tensor]:
        """Gathers from (rows, key heads, sharing) to (groups and slots, sharing, key heads), and back."""
        row_of_slot = np.zeros(len(self._steps) * self._slots_per_group, dtype=np.int64)
        row_of_slot[self._places] = np.arange(len(self._places))
        by_row, by_slot = (np.arange(heads).reshape(shape).T.ravel() for shape in [(key_heads, -1), (-1, key_heads)])
        there, back = row_of_slot[:, None] * heads + by_row, self._places[:, None] * heads + by_slot
        return self._upload(there.ravel()), self._upload(back.ravel())

    def _entries_to_write(self, heads: int) -> Tensor:
        """For each row and head, which of a layer's (groups * heads * entries) vectors this step fills."""
        groups, slots = self._running
        entry = self._counts_on_device[1].index_select(0, groups) * self._slots_per_group + slots + self.prompt_width
        head = groups[:, None] * heads + torch.arange(heads, device=groups.device)
        return (head * self._entries(self._held_steps) + entry[:, None]).flatten()

    def _mask(self, window: int | None, sharing: int, dtype: torch.dtype) -> Tensor:
        padding, steps = self._counts_on_device[:2, :, None]
        times, now = self._times[: self._stop], steps + self.prompt_width
        oldest = torch.maximum(padding, now - (window - 1)) if window else padding
        visible = ((times >= oldest) & (times <= now))[:, None] & self._is_own[:, : self._stop]
        # (groups, 1, slots * sharing, entries), to match the queries.
        visible = visible[:, None, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3).contiguous()
        return visible if self._device.needs_boolean_mask else additive_mask(visible, dtype)

    def _upload(self, indices: Indices) -> Tensor:
        return upload(indices, self._device.torch)


def _vectors(states: Tensor) -> Tensor:
    """Those of (batch, heads, tokens, size), numbered token by token, which is how they usually lie in memory."""
    return states.transpose(1, 2).reshape(-1, states.shape[3])
