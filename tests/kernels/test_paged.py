"""The kernels that attend over the paged KV cache."""

import os
import subprocess
import sys

import numpy as np
import paged_attention
import pytest
import torch
from paged_attention import SEEDS, assert_right

from tunefork._devices import Capability, Cpu, choose_device
from tunefork._kernels.attention import paged
from tunefork._kernels.attention.paged import PAGE, GatheredAttention
from tunefork._kernels.native.paged import NativePagedAttention

NO_TRITON = "Triton has no build for this platform"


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_native_kernel_is_right(dtype):
    if reason := Cpu().lacks(Capability.NATIVE_KERNELS):
        pytest.skip(reason)
    for seed in SEEDS:
        assert_right(NativePagedAttention, seed, Cpu(), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The interpreter's bf16 is not sound.
@pytest.mark.sampled(every=2)
def test_the_triton_kernel_is_right_in_the_interpreter(dtype):
    pytest.importorskip("triton", reason=NO_TRITON)
    command, environment = [sys.executable, paged_attention.__file__, dtype], os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "shared_kilobytes"),
    [(("cuda", 75, 32), 64), (("cuda", 80, 32), 99), (("cuda", 90, 32), 227), (("hip", "gfx942", 64), 64)],
    ids=["sm_75", "sm_80", "sm_90", "gfx942"],
)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
@pytest.mark.sampled(every=24)
def test_the_triton_kernel_compiles_and_fits_in_shared_memory(target, shared_kilobytes, head_size, dtype):
    triton = pytest.importorskip("triton", reason=NO_TRITON)
    from tunefork._kernels.attention import triton_paged

    types = dict.fromkeys(["width", "pages", "window", "splits"], "i32") | {"scale": "fp32"}
    types |= dict.fromkeys(["mixed", "totals", "mixed_out", "totals_out"], "*fp32")
    types |= dict.fromkeys(["tables", "lengths"], "*i64")
    functions, states = (triton_paged.split_kernel, triton_paged.join_kernel), f"*fp{8 * dtype.itemsize}"
    for function, sizes in zip(functions, triton_paged.constants(4, head_size, head_size, dtype), strict=True):
        signature = {each: "constexpr" if each in sizes else types.get(each, states) for each in function.arg_names}
        aligned = {(n,): [["tt.divisibility", 16]] for n, each in enumerate(signature.values()) if each[0] == "*"}
        source = triton.compiler.ASTSource(function, signature, sizes, aligned)
        built = triton.compile(source, triton.backends.compiler.GPUTarget(*target), triton_paged.LAUNCH)
        assert built.metadata.shared <= shared_kilobytes * 1024
