"""The kernels that attend over the paged KV cache."""

import os
import subprocess
import sys

import numpy as np
import paged_attention
import pytest
import torch
from paged_attention import SEEDS, assert_right
from triton_targets import NO_TRITON, TARGETS_FOR_DECODING, assert_compiles_and_fits

from tunefork._devices import Cpu, choose_device
from tunefork._kernels.attention import paged
from tunefork._kernels.attention.paged import PAGE, GatheredAttention


@pytest.mark.parametrize("block_sizes", [paged._BLOCK_SIZES, (1,), (4,), (64,)])
def test_the_reference_is_right_with_blocks_of_any_size(block_sizes, device, monkeypatch):
    monkeypatch.setattr(paged, "_BLOCK_SIZES", block_sizes)
    monkeypatch.setattr(paged, "_PAGES_AT_A_TIME_ON_HOST", 64)
    for seed in SEEDS:
        assert_right(GatheredAttention, seed, choose_device(str(device)).value)


def test_a_groups_prompt_is_gathered_once():
    tables = np.array([[*range(1 + 20 * (row // 8), 21 + 20 * (row // 8)), 100 + row] for row in range(32)])
    layout = GatheredAttention.lay_out(tables, np.full(32, 20 * PAGE + 3), Cpu(), is_static=False)
    assert sum(pages.size for pages in layout[::2]) == 4 * 20 + 32


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The interpreter's bf16 is not sound.
@pytest.mark.sampled(every=2)
@pytest.mark.exhaustive
def test_the_triton_kernel_is_right_in_the_interpreter(dtype):
    pytest.importorskip("triton", reason=NO_TRITON)
    command, environment = [sys.executable, paged_attention.__file__, dtype], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TARGETS_FOR_DECODING)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
@pytest.mark.sampled(every=48)
def test_the_triton_kernel_compiles_and_fits_in_shared_memory(architecture, head_size, dtype):
    pytest.importorskip("triton", reason=NO_TRITON)
    from tunefork._kernels.attention import triton_paged

    types = dict.fromkeys(["width", "pages", "window", "splits"], "i32") | {"scale": "fp32"}
    types |= dict.fromkeys(["mixed", "totals", "mixed_out", "totals_out"], "*fp32")
    types |= dict.fromkeys(["tables", "lengths"], "*i64")
    functions, states = (triton_paged.split_kernel, triton_paged.join_kernel), f"*fp{8 * dtype.itemsize}"
    for function, sizes in zip(functions, triton_paged.constants(4, head_size, head_size, dtype), strict=True):
        signature = {each: types.get(each, states) for each in function.arg_names}
        assert_compiles_and_fits(function, signature, sizes, triton_paged.LAUNCH, architecture)
