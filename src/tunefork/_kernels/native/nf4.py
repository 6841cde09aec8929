"""Calling `nf4.cpp`. The functions take what `Nf4Kernel` describes."""

from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from tunefork._kernels.native.library import library
from tunefork._kernels.nf4 import BLOCK, Nf4Kernel, Packed, levels_on

_IS_BF16 = {torch.float32: False, torch.bfloat16: True}


def _call(name: str, dtype: torch.dtype, packed: Packed, *others: Tensor | int) -> None:
    """Each tensor must be contiguous."""
    weights = packed.codes, packed.scales, levels_on(packed.codes.device)
    arguments = torch.get_num_threads(), _IS_BF16[dtype], *weights, *others
    getattr(library(), name)(
        *(c_void_p(each.data_ptr()) if isinstance(each, Tensor) else c_int64(each) for each in arguments)
    )


def _unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    blocks = packed.scales.new_empty(len(packed.scales), BLOCK, dtype=dtype)
    _call("nf4_unpack", dtype, packed, len(blocks), blocks)
    return blocks


def _product(x: Tensor, packed: Packed, ends: Tensor | None) -> Tensor:
    ends = torch.tensor([len(x)], dtype=torch.int32) if ends is None else ends
    output = x.new_empty(len(x), packed.shape[-2], dtype=torch.float32)
    _call("nf4_product", x.dtype, packed, len(ends), *packed.shape[-2:], ends, x.contiguous(), output)
    return output


KERNEL = Nf4Kernel(_unpack, _product, max_rows=32)
