"""Context parallelism: a group of ranks shares one forest, and node `i` lives on rank `i % size`.

Around attention the ranks exchange nodes for heads (Ulysses). Each then has the whole forest for some heads, so every
kernel works unchanged, and a forest of any shape is balanced. Each rank runs the head on an equal share of the targets,
and all get all the log-probabilities, so each forms the same loss.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from tunefork._core.forest import Forest, Indices
from tunefork._devices import Device, upload
from tunefork._distributed.groups import RankGroup
from tunefork._models.fast.attention import ForestLayout, why_not_layout
from tunefork._models.structure import attention_widths, layer_configs


def why_no_context_parallel(backbone: Any, device: Device, size: int, takes_images: bool) -> str | None:
    """As far as that is known without a pass."""
    if takes_images:
        return "a record with images cannot be spread over ranks"
    if reason := why_not_layout(backbone, ForestLayout.FLAT, device):
        return reason
    heads = math.gcd(*(attention_widths(each)[0] for each in layer_configs(backbone.config)))
    return f"{size} does not divide its {heads} attention heads" if heads % size else None


class SplitForest:
    def __init__(self, forest: Forest, group: RankGroup, device: Device) -> None:
        self._group, self._device = group, device
        self.whole = forest.padded_to(group.size * device.rounded_rows(math.ceil(len(forest) / group.size) + 1))
        # Every rank has a padding node. Some kinds of RoPE look at the highest position, so padding is given that.
        positions = np.pad(forest.positions, (0, len(self.whole) - len(forest)), constant_values=forest.positions.max())
        # Only its tokens and positions are this rank's, which is all that the backbone reads.
        self.own = replace(self.whole, tokens=self.own_nodes(self.whole.tokens), positions=self.own_nodes(positions))

    def own_nodes(self, by_node: np.ndarray) -> np.ndarray:
        return by_node[self._group.index :: self._group.size].copy()

    def attend(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *options: Any
    ) -> Tensor:
        """From (1, heads, own nodes, size) to (1, own nodes, heads, size). `attention` is the whole forest's."""
        group = self._group
        copies = math.lcm(key.shape[1], group.size) // key.shape[1]
        if copies > 1:
            key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))
        attended = attention(*(self._by_heads(each.to(value.dtype)) for each in (query, key, value)), *options)
        # As (ranks, own nodes, own heads, size), both before and after the exchange.
        returned = group.exchange(attended.squeeze(0).unflatten(0, (-1, group.size)).transpose(0, 1))
        return returned.transpose(0, 1).flatten(1, 2)[None]

    def _by_heads(self, states: Tensor) -> Tensor:
        """From (1, heads, own nodes, size) to (1, own heads, nodes, size)."""
        received = self._group.exchange(states.squeeze(0).unflatten(0, (self._group.size, -1)).transpose(1, 2))
        return received.transpose(0, 1).flatten(0, 1).transpose(0, 1)[None]

    def own_share(self, nodes: Indices, states_at: Callable[[Indices], Tensor]) -> Tensor:
        """The states of this rank's share of `nodes`, from whichever ranks hold them. `states_at` reads `self.own`."""
        group = self._group
        places, holders = np.divmod(group.shares(nodes), group.size)
        is_here, sources = holders == group.index, holders[group.index]
        # One more is read, so that a rank which holds none of the nodes still runs the last layer.
        states = states_at(np.append(places[is_here], 0))[:-1]
        received = group.exchange(states, is_here.sum(1).tolist(), np.bincount(sources, minlength=group.size).tolist())
        return received.index_select(0, upload(sources.argsort(kind="stable").argsort(), self._device.torch))
