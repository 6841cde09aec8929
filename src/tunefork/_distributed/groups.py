"""Exchanges among a few ranks within a forward pass, each with its backward pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RankGroup:
    """By default, one rank alone. Every member must make the same calls, in the same order."""

    index: int = 0
    size: int = 1
    process_group: Any = None

    @classmethod
    def along(cls, device_mesh: Any, dimension: str) -> Self:
        own = device_mesh[dimension]
        return cls(own.get_local_rank(), own.size(), own.get_group())

    def exchange(self, rows: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()) -> Tensor:
        """All-to-all, with so many rows for and from each member. Without counts, the parts are equal."""
        return _Exchange.apply(self.process_group, rows, list(sent) or None, list(received) or None)

    def shares(self, values: np.ndarray) -> np.ndarray:
        """(members, values of each). The first values fill the last places, so no member is left with none."""
        return np.resize(values, (self.size, math.ceil(len(values) / self.size)))

    def own_share(self, values: np.ndarray) -> np.ndarray:
        return self.shares(values)[self.index]

    def join(self, share: Tensor, count: int) -> Tensor:
        """The `count` rows of all shares. Every member must form the same loss from them."""
        whole = _Join.apply(self, share) if self.size > 1 else share
        # FSDP warns of a result that is a view.
        return whole if len(whole) == count else whole[:count].clone()

    def sum(self, part: Tensor) -> Tensor:
        """As for `join`, every member must form the same loss from the result."""
        return self.join(part[None], self.size).sum(0) if self.size > 1 else part


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, rows: Tensor, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.way_back = group, received, sent
        output = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received = ctx.way_back
        return None, _Exchange.apply(group, grad, sent, received), None, None


class _Join(torch.autograd.Function):
    """All members get the same gradient, so each keeps that of its own share and sends nothing back."""

    @staticmethod
    def forward(ctx: Any, group: RankGroup, share: Tensor) -> Tensor:
        ctx.own = slice(group.index * len(share), (group.index + 1) * len(share))
        whole = share.new_empty(group.size * len(share), *share.shape[1:])
        dist.all_gather(list(whole.chunk(group.size)), share.contiguous(), group.process_group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad[ctx.own]
