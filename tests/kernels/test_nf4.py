"""NF4's codes and values, against bitsandbytes."""

import bitsandbytes.functional as bnb
import pytest
import torch
from nf4_oracle import bitsandbytes_rounding

from tunefork._kernels.nf4 import Packed, rounded_as_nf4


@pytest.mark.parametrize("shape", [(48, 128), (5, 50), (7, 33), (1, 3)], ids=str)
def test_codes_and_scales_are_those_of_bitsandbytes(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight.view(-1)[64:128] = 0
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    packed = Packed.of(weight)
    assert torch.equal(packed.codes[: len(codes)], codes.flatten())
    assert torch.equal(packed.scales, state.absmax)
    levels = state.code[torch.stack([codes >> 4, codes & 15], 1).flatten().long()]
    expected = levels[: weight.numel()] * state.absmax.repeat_interleave(64)[: weight.numel()]
    assert torch.equal(rounded_as_nf4(weight.float()), expected.view(shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [48, 50])
def test_both_paths_give_the_values_of_bitsandbytes(dtype, width):
    weight = torch.randn(36, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = bitsandbytes_rounding(weight)
    assert rounded_as_nf4(weight).dtype == dtype
    assert torch.equal(rounded_as_nf4(weight), expected)
    assert torch.equal(Packed.of(weight).values(dtype, by_bitsandbytes=True), expected)


def test_the_codes_do_not_depend_on_the_precision():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Packed.of(weight).codes, Packed.of(weight.bfloat16()).codes)
    assert torch.equal(Packed.of(weight.bfloat16().half()).codes, Packed.of(weight).codes)
