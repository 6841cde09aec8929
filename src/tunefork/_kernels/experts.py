"""The products of a mixture of experts, over rows that are sorted by their expert."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunefork._core.private_api import grouped_mm
from tunefork._devices import Capability, Device, upload
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.nf4 import Packed

# The grouped product wants each matrix's rows to begin at a multiple of 16 bytes.
_ALIGNMENT = 8
# Up to this many tokens, as in decoding, it pays to look for experts that have no rows.
_FEW_TOKENS = 256

# From rows of (rows, in) and a stack of (experts, in, out), each row times its own expert's matrix.
Product = Callable[[Tensor, Any], Tensor]


@dataclass(frozen=True)
class Routing:
    """Each token makes one row for each expert that it meets."""

    # For each row, its token and its expert.
    tokens: Tensor
    experts: Tensor
    # For each expert, the index past its last row.
    ends: Tensor
    # (tokens, experts for each token): where their rows are.
    rows: Tensor

    @classmethod
    def of(cls, chosen: Tensor, expert_count: int) -> "Routing":
        """`chosen` is (tokens, experts for each token)."""
        experts, order = chosen.flatten().sort(stable=True)
        ends = (experts <= torch.arange(expert_count, device=chosen.device)[:, None]).sum(1, dtype=torch.int32)
        return cls(order // chosen.shape[1], experts, ends, order.argsort().view_as(chosen))

    @cached_property
    def counts(self) -> list[int]:
        """Each expert's rows. It waits for the device."""
        return np.diff(self.ends.tolist(), prepend=0).tolist()

    def among_busiest(self, count: int) -> tuple[Tensor, "Routing"]:
        """`count` experts that include all with rows, and the routing for a stack of only those."""
        is_idle = self.ends == functional.pad(self.ends[:-1], (1, 0))
        kept = is_idle.int().argsort(stable=True)[:count].sort().values
        return kept, replace(self, ends=self.ends.index_select(0, kept))

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """From (rows, size) to (tokens, size), by the router's `weights`."""
        return (outputs.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape) * weights[..., None]).sum(1)


def grouped_product(routing: Routing, device: Device, rows: Tensor, stack: Tensor) -> Tensor:
    return grouped_mm(rows.contiguous(), stack, routing.ends)


def product_by_expert(routing: Routing, device: Device, rows: Tensor, stack: Tensor) -> Tensor:
    """For a device whose own product is faster than what the grouped one falls back on."""
    if torch.is_grad_enabled():  # The adapter's narrow products, which autograd must follow.
        return grouped_product(routing, device, rows, stack)
    pairs = zip(rows.split(routing.counts), stack, strict=True)
    return torch.cat([device.linear(own, matrix.T) for own, matrix in pairs if len(own)])


def packed_product(routing: Routing, device: Device, rows: Tensor, stack: Packed) -> Tensor:
    """For a stack in NF4. With few tokens, the experts that have no rows stay packed."""
    nf4 = kernel(Operator.NF4, device)
    if (product := nf4.few_rows_product(rows, stack, routing.ends)) is not None:
        return product.to(rows.dtype)
    if len(routing.rows) <= _FEW_TOKENS and stack.has_separate_matrices:
        # Counting them waits for the device, which a graph cannot do. There, each row may have an expert of its own.
        busy = int(np.count_nonzero(routing.counts)) if device.lacks(Capability.GRAPHS) else len(rows)
        if 0 < busy < len(routing.ends):
            kept, routing = routing.among_busiest(busy)
            stack = stack.select(kept)
    return kernel(Operator.EXPERTS, device)(routing, device, rows, stack.values(rows.dtype, nf4))


def packed_batched_product(device: Device, rows: Tensor, stack: Packed) -> Tensor:
    """`torch.bmm` for a stack in NF4. With few tokens, the experts whose rows are all zeros stay packed."""
    nf4 = kernel(Operator.NF4, device)
    # Finding them waits for the device, which a graph cannot do.
    if rows.shape[1] > _FEW_TOKENS or not stack.has_separate_matrices or not device.lacks(Capability.GRAPHS):
        return torch.bmm(rows, stack.values(rows.dtype, nf4))
    busy = upload(np.flatnonzero((rows != 0).flatten(1).any(1).tolist()), rows.device)
    output = rows.new_zeros(*rows.shape[:2], stack.shape[1 if stack.is_transposed else 2])
    if len(busy):
        output.index_add_(0, busy, torch.bmm(rows.index_select(0, busy), stack.select(busy).values(rows.dtype, nf4)))
    return output


def low_rank_product(product: Product, rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """LoRA's part, from stacks of (experts, in, rank) and (experts, rank, out). No expert's full update is formed."""
    spare = -first.shape[2] % _ALIGNMENT
    first, second = functional.pad(first, (0, spare)), functional.pad(second, (0, 0, 0, spare))
    return product(product(rows, first.contiguous()), second.contiguous())


class FrozenProduct(torch.autograd.Function):
    """Asks for the stack again on the way back, so that a quantised one is not kept at its full size."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, product: Product, stack: Callable[[], Tensor | Packed]) -> Tensor:
        ctx.product, ctx.stack = product, stack
        return product(rows, stack())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.product(grad, ctx.stack().mT), None, None
