"""One FlexAttention call, which torch compiles with the forest's rule as its mask."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tunefork._kernels.attention.base import ForestAttention

_TILE = 128
_compiled = torch.compile(flex_attention, dynamic=True)


class FlexAttention(ForestAttention):
    def _lay_out(self, window: int | None, dtype: torch.dtype) -> BlockMask:
        forest, in_use = self._forest, self._tiles_in_use(_TILE, window)
        # The kernel asks about whole tiles. A node past the last is seen by none.
        spare = 0, -len(forest) % _TILE
        end, positions = (self._upload(np.pad(each, spare)) for each in (forest.end, forest.positions))
        # A tensor, so that one compiled kernel serves every window.
        oldest = positions - (window or len(forest))

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (positions[key] > oldest[query])

        counts, tiles = (
            self._upload(each)[None, None].int() for each in (in_use.sum(1), np.argsort(~in_use, 1, kind="stable"))
        )
        return BlockMask.from_kv_blocks(
            counts, tiles, BLOCK_SIZE=_TILE, mask_mod=sees, seq_lengths=(len(forest), len(forest))
        )

    def _attend(self, layout: BlockMask, scale: float, *states: Tensor) -> Tensor:
        query, key, value = (each[None].transpose(1, 2) for each in states)
        output = _compiled(query, key, value, block_mask=layout, scale=scale, enable_gqa=True)
        assert isinstance(output, Tensor)
        return output.squeeze(0).transpose(0, 1)
