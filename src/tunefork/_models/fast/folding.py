"""Prefix sharing for models whose mixers cannot take the flat forest, such as linear attention, Mamba or soft-caps.

The model is given the forest's root-to-leaf paths as a right-padded batch, so that its own masks, positions and mixers
run untouched. Around each block that treats every token alone, the batch is *folded* to the forest's nodes and then
unfolded. In a causal model all copies of a node hold the same values, so that is exact.

    paths  A B C     nodes  0 1 2     folded  A B C D
           A B D            0 1 3
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunefork._core.forest import Forest, in_forest_order, shared_lengths
from tunefork._core.sequences import TokenSequence
from tunefork._devices import upload
from tunefork._kernels.attention import ForestAttention
from tunefork._models.nf4 import Nf4Linear
from tunefork._models.structure import is_experts

# What a padded position costs beside a node: only the mixers work on it.
_PADDING_COST = 0.4
_TOKENWISE_BLOCKS = ("MLP", "Moe", "MoE", "MoeBlock", "Experts")


class Folding:
    """Between a batch of (paths, width, ...) and the forest's (1, nodes, ...)."""

    def __init__(self, forest: Forest, device: torch.device) -> None:
        leaves = [stop - 1 for _, stop in forest.runs if forest.end[stop - 1] == stop]
        paths = [np.append(forest.ancestors(leaf), leaf) for leaf in leaves]
        width = max(map(len, paths))
        # Padding repeats the leaf. Nothing before it sees it, and no result is read from it.
        nodes = np.stack([np.pad(path, (0, width - len(path)), mode="edge") for path in paths])
        self.tokens = forest.tokens[nodes]
        self._shape = nodes.shape
        self._nodes = upload(nodes.ravel(), device)
        self._first_copies = upload(np.unique(nodes, return_index=True)[1], device)

    def fold(self, batch: Tensor) -> Tensor:
        return batch.flatten(0, 1).index_select(0, self._first_copies)[None]

    def unfold(self, nodes: Tensor) -> Tensor:
        return nodes[0].index_select(0, self._nodes).unflatten(0, self._shape)

    def around(self, forward: Callable[..., Any], takes_rows: bool, *arguments: Any, **keywords: Any) -> Any:
        """Experts take the batch as rows, (paths * width, ...). Other blocks may give it back in that form."""

        def folded(value: Any) -> Any:
            if isinstance(value, Tensor) and takes_rows and value.ndim == 2 and len(value) == len(self._nodes):
                return value.index_select(0, self._first_copies)
            return self.fold(value) if isinstance(value, Tensor) and value.shape[:2] == self._shape else value

        def unfolded(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim == 2 and len(value) == len(self._first_copies):
                return value.index_select(0, self._nodes)
            is_nodes = isinstance(value, Tensor) and value.shape[:2] == (1, len(self._first_copies))
            return self.unfold(value) if is_nodes else value

        result = forward(*map(folded, arguments), **{name: folded(value) for name, value in keywords.items()})
        return tuple(map(unfolded, result)) if isinstance(result, tuple) else unfolded(result)

    def is_batch(self, x: Any, takes_rows: bool) -> bool:
        if not isinstance(x, Tensor):
            return False
        return (x.ndim == 3 and x.shape[:2] == self._shape) or (
            takes_rows and x.ndim == 2 and len(x) == len(self._nodes)
        )

    def attend(
        self,
        attention: ForestAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """The forest's attention, for a hybrid's plain layers. Each input is (paths, heads, width, size)."""
        query, key, value = (self.fold(each.transpose(1, 2)).transpose(1, 2) for each in (query, key, value))
        return self.unfold(attention(query, key, value, scale, window))


def tokenwise_blocks(layers: Sequence[nn.Module]) -> dict[nn.Module, bool]:
    """Each, with whether it takes the batch as rows. The start-up check would catch one that mixes tokens after all."""
    return {
        module: is_experts(module) or isinstance(module, lora.ParamWrapper)
        for layer in layers
        for module in layer.modules()
        if type(module) in (nn.Linear, Conv1D, Nf4Linear, lora.Linear, lora.ParamWrapper)
        or type(module).__name__.endswith(_TOKENWISE_BLOCKS)
    }


def batches_of_like_length(sequences: Sequence[TokenSequence], call_cost: int) -> list[list[int]]:
    """The sequences' indices, cut into padded batches. `call_cost` is what one more batch costs, in tokens."""
    order = in_forest_order([[each] for each in sequences])

    def join(batches: Sequence[list[int]], gains: Iterable[float]) -> list[list[int]]:
        """Each batch joins the one before it where its gain outweighs the padding."""
        joined = [batches[0]]
        for batch, gain in zip(batches[1:], gains, strict=False):
            padding = (
                _padded(sequences, joined[-1] + batch) - _padded(sequences, joined[-1]) - _padded(sequences, batch)
            )
            if _PADDING_COST * padding <= gain:
                joined[-1] = joined[-1] + batch
            else:
                joined.append(batch)
        return joined

    # First those that share a prefix, which stand side by side in the forest, and then those of like length.
    sharing = join([[index] for index in order], ((1 - _PADDING_COST) * each for each in shared_lengths(sequences)))
    sharing.sort(key=lambda batch: _padded(sequences, batch) / len(batch))
    return join(sharing, repeat(call_cost))


def _padded(sequences: Sequence[TokenSequence], batch: Sequence[int]) -> int:
    return len(batch) * max(len(sequences[index]) for index in batch)
