"""One variable-length FlashAttention call. Each run of nodes asks, and its keys are its path from the root.

The causal mask of that kernel is aligned to the bottom right, so a run sees all of its ancestors.
"""

from dataclasses import dataclass
from functools import partial
from inspect import signature

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tunefork._kernels.attention.base import ForestAttention

_TAKES_GROUPED_KEYS = "enable_gqa" in signature(varlen_attn).parameters


@dataclass(frozen=True)
class _Layout:
    # The nodes to gather, run after run; None where they are simply all the nodes.
    keys: Tensor | None
    # Where each run's queries begin and its keys begin, and then the most that a run has of each.
    bounds: tuple[Tensor, Tensor, int, int]
    # How far a query sees to the left and to the right. -1 is without limit.
    reach: tuple[int, int]


class VarlenAttention(ForestAttention):
    def _lay_out(self, window: int | None, dtype: torch.dtype) -> _Layout:
        runs = self._forest.runs
        keys = [self._keys_of(start, stop, window) for start, stop in runs]
        query_counts, key_counts = [stop - start for start, stop in runs], list(map(len, keys))
        query_starts, key_starts = (self._upload(np.cumsum([0, *each])).int() for each in (query_counts, key_counts))
        return _Layout(
            keys=self._upload(np.concatenate(keys)) if sum(key_counts) > len(self._forest) else None,
            bounds=(query_starts, key_starts, max(query_counts), max(key_counts)),
            reach=(window - 1 if window else -1, 0),
        )

    def _attend(self, layout: _Layout, scale: float, *states: Tensor) -> Tensor:
        gathered = 0 if layout.keys is None else len(layout.keys)
        return self._keeping_no_copies(gathered, partial(_attend, layout, scale), *states)


def _attend(layout: _Layout, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if layout.keys is not None:
        key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    sharing = query.shape[1] // key.shape[1]
    if sharing > 1 and not _TAKES_GROUPED_KEYS:
        key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
    call = partial(varlen_attn, enable_gqa=True) if key.shape[1] < query.shape[1] else varlen_attn
    output = call(query, key, value, *layout.bounds, scale=scale, window_size=layout.reach)
    assert isinstance(output, Tensor)
    return output
