"""NF4: four bits for each weight and a scale for each block of 64, laid out as bitsandbytes has them."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 64
# Weights are packed and unpacked through 8 bytes each, and a stack of experts can hold a billion.
_BLOCKS_PACKED_AT_ONCE, _BLOCKS_UNPACKED_AT_ONCE = 2**15, 2**20
# Quantiles of a normal distribution, with an exact zero, from the QLoRA paper.
# fmt: off
_LEVELS = torch.tensor([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
])
# fmt: on
# The two levels that each of the 256 bytes stands for. A look-up needs no operators on bits, which a plug-in may lack.
_PAIRS = torch.cartesian_prod(_LEVELS, _LEVELS)
# Both tables, on each device that has asked.
_TABLES = {_LEVELS.device: (_LEVELS, _PAIRS)}


@dataclass(frozen=True)
class Packed:
    """A matrix or a stack of them, row after row. Zeros fill its last block."""

    # uint8, two weights in each, the earlier in the high bits.
    codes: Tensor
    # fp32: each block's largest magnitude.
    scales: Tensor
    # As it is stored.
    shape: tuple[int, ...]
    # Whether it stands for the transpose of what is stored.
    is_transposed: bool = False

    @classmethod
    def of(cls, weight: Tensor) -> "Packed":
        at_once = weight.numel() if weight.is_meta else _BLOCKS_PACKED_AT_ONCE * BLOCK
        parts = [_pack(part) for part in weight.detach().flatten().split(at_once)]
        codes, scales = (torch.cat(each) for each in zip(*parts, strict=True))
        return cls(codes, scales, tuple(weight.shape))

    @property
    def mT(self) -> "Packed":
        """Named as a tensor's is, so that either can be the stack of a product."""
        return replace(self, is_transposed=not self.is_transposed)

    @property
    def has_separate_matrices(self) -> bool:
        """Whether no block holds weights of two matrices of the stack."""
        return math.prod(self.shape[1:]) % BLOCK == 0

    def select(self, matrices: Tensor) -> "Packed":
        """A stack of the `matrices` with these indices. It needs `has_separate_matrices`."""
        codes, scales = (
            each.view(self.shape[0], -1).index_select(0, matrices).flatten() for each in (self.codes, self.scales)
        )
        return replace(self, codes=codes, scales=scales, shape=(len(matrices), *self.shape[1:]))

    def to(self, device: torch.device) -> "Packed":
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def values(self, dtype: torch.dtype, kernel: "Nf4Kernel | None" = None) -> Tensor:
        blocks = (kernel or PORTABLE).unpack(self, dtype)
        stored = blocks.view(-1)[: math.prod(self.shape)].view(self.shape)
        return stored.mT if self.is_transposed else stored


@dataclass(frozen=True)
class Nf4Kernel:
    # Gives every block's weights, as (blocks, 64).
    unpack: Callable[[Packed, torch.dtype], Tensor]
    # From (rows, in) and a weight that is stored as (out, in), it gives (rows, out) in fp32, and writes no unpacked
    # weight to memory. A stack comes with the int32 index past each matrix's last row.
    product: Callable[[Tensor, Packed, Tensor | None], Tensor] | None = None
    # With more rows for each matrix, unpacking once for the device's own product is faster.
    max_rows: int = 0

    def few_rows_product(self, x: Tensor, packed: Packed, ends: Tensor | None = None) -> Tensor | None:
        """`x @ packed` in fp32, for a caller to add to before rounding. None where the weight must be unpacked."""
        is_few = 0 < len(x) <= self.max_rows * math.prod(packed.shape[:-2])
        if self.product and is_few and packed.is_transposed and packed.shape[-1] % BLOCK == 0:
            return self.product(x, packed, ends)
        return None


def _tables_on(device: torch.device) -> tuple[Tensor, Tensor]:
    if device not in _TABLES:
        _TABLES[device] = _LEVELS.to(device), _PAIRS.to(device)
    return _TABLES[device]


def levels_on(device: torch.device) -> Tensor:
    return _tables_on(device)[0]


def _through_torch(packed: Packed, dtype: torch.dtype) -> Tensor:
    _, pairs = _tables_on(packed.codes.device)

    def unpacked(codes: Tensor, scales: Tensor) -> Tensor:
        return pairs.index_select(0, codes.int()).view(-1, BLOCK).mul_(scales[:, None])

    if len(packed.scales) <= _BLOCKS_UNPACKED_AT_ONCE:
        return unpacked(packed.codes, packed.scales).to(dtype)
    blocks = packed.scales.new_empty(len(packed.scales), BLOCK, dtype=dtype)
    parts = blocks, packed.codes.view(-1, BLOCK // 2), packed.scales
    for part, codes, scales in zip(*(each.split(_BLOCKS_UNPACKED_AT_ONCE) for each in parts), strict=True):
        part.copy_(unpacked(codes.flatten(), scales))
    return blocks


@cache
def _quieten_bitsandbytes() -> None:
    """On a CPU it warns of a missing kernel that is not used here. Only once: setting a level visits every logger."""
    logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)


def _through_bitsandbytes(packed: Packed, dtype: torch.dtype) -> Tensor:
    _quieten_bitsandbytes()
    # It is an extra, and takes seconds to import.
    from bitsandbytes.functional import QuantState, dequantize_4bit

    # As rows of one block each, since its AVX-512 kernel takes wrong scales at some widths, such as 32 and 48.
    shape = torch.Size([len(packed.scales), BLOCK])
    state = QuantState(packed.scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(packed.codes[:, None], state)


PORTABLE, BITSANDBYTES = Nf4Kernel(_through_torch), Nf4Kernel(_through_bitsandbytes)


def _pack(flat: Tensor) -> tuple[Tensor, Tensor]:
    # Through bf16, so that a weight has the same codes whether it was loaded in that or in fp32.
    blocks = functional.pad(flat.bfloat16(), (0, -len(flat) % BLOCK)).float().view(-1, BLOCK)
    scales = blocks.abs().amax(dim=1)
    blocks *= scales.clamp(min=1e-38).reciprocal()[:, None]
    borders = ((_LEVELS[:-1] + _LEVELS[1:]) / 2).to(flat.device)
    high, low = torch.bucketize(blocks, borders, out_int32=True).view(-1, 2).unbind(1)
    return low.add(high, alpha=16).to(torch.uint8), scales


def rounded_as_nf4(weight: Tensor) -> Tensor:
    """What a quantised layer computes with in place of this (out, in) weight, in the weight's dtype."""
    return Packed.of(weight).values(weight.dtype)
