"""NF4: four bits for each weight and a scale for each block of 64, laid out as bitsandbytes has them."""

import logging
import math
from dataclasses import dataclass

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
# The two levels that each of the 256 bytes stands for, on each device that has asked. A look-up needs no operators on
# bits, which a plug-in may lack.
_PAIRS = {_LEVELS.device: torch.cartesian_prod(_LEVELS, _LEVELS)}


@dataclass(frozen=True)
class Packed:
    """A matrix or a stack of them, row after row. Zeros fill its last block."""

    # uint8, two weights in each, the earlier in the high bits.
    codes: Tensor
    # fp32: each block's largest magnitude.
    scales: Tensor
    shape: tuple[int, ...]

    @classmethod
    def of(cls, weight: Tensor) -> "Packed":
        at_once = weight.numel() if weight.is_meta else _BLOCKS_PACKED_AT_ONCE * BLOCK
        parts = [_pack(part) for part in weight.detach().flatten().split(at_once)]
        codes, scales = (torch.cat(each) for each in zip(*parts, strict=True))
        return cls(codes, scales, tuple(weight.shape))

    def values(self, dtype: torch.dtype, by_bitsandbytes: bool = False) -> Tensor:
        blocks = self._through_bitsandbytes(dtype) if by_bitsandbytes else self._through_torch(dtype)
        return blocks.view(-1)[: math.prod(self.shape)].view(self.shape)

    def _through_torch(self, dtype: torch.dtype) -> Tensor:
        device = self.codes.device
        if device not in _PAIRS:
            _PAIRS[device] = _PAIRS[_LEVELS.device].to(device)

        def unpacked(codes: Tensor, scales: Tensor) -> Tensor:
            return _PAIRS[device].index_select(0, codes.int()).view(-1, BLOCK).mul_(scales[:, None])

        if len(self.scales) <= _BLOCKS_UNPACKED_AT_ONCE:
            return unpacked(self.codes, self.scales).to(dtype)
        blocks = self.scales.new_empty(len(self.scales), BLOCK, dtype=dtype)
        parts = blocks, self.codes.view(-1, BLOCK // 2), self.scales
        for part, codes, scales in zip(*(each.split(_BLOCKS_UNPACKED_AT_ONCE) for each in parts), strict=True):
            part.copy_(unpacked(codes.flatten(), scales))
        return blocks

    def _through_bitsandbytes(self, dtype: torch.dtype) -> Tensor:
        # It is an extra, and takes seconds to import. On a CPU it warns of a missing kernel that is not used here.
        logging.getLogger("bitsandbytes.backends.cpu").setLevel(logging.ERROR)
        from bitsandbytes.functional import QuantState, dequantize_4bit

        # As rows of one block each, since its AVX-512 kernel takes wrong scales at some widths, such as 32 and 48.
        shape = torch.Size([len(self.scales), BLOCK])
        state = QuantState(self.scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(self.codes[:, None], state)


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
