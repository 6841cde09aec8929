"""NF4's codes, values and kernels, against bitsandbytes."""

import os
import subprocess
import sys

import bitsandbytes.functional as bnb
import nf4_kernels
import pytest
import torch
from nf4_oracle import bitsandbytes_rounding
from triton_targets import NO_TRITON, TARGETS, assert_compiles_and_fits

from tunefork._devices import Capability, Cpu, Precision, choose_device
from tunefork._kernels.candidates import Operator, Widths, candidate_named, kernel
from tunefork._kernels.experts import Routing, packed_batched_product, packed_product
from tunefork._kernels.nf4 import BITSANDBYTES, PORTABLE, Nf4Kernel, Packed, rounded_as_nf4
from tunefork._kernels.trials import LIMITS, KernelTrial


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
    assert torch.equal(Packed.of(weight).values(dtype, BITSANDBYTES), expected)


def test_the_codes_do_not_depend_on_the_precision():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Packed.of(weight).codes, Packed.of(weight.bfloat16()).codes)
    assert torch.equal(Packed.of(weight.bfloat16().half()).codes, Packed.of(weight).codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("threads", [1, 2])
def test_the_native_kernels_are_right(dtype, threads, monkeypatch):
    if reason := Cpu().lacks(Capability.NATIVE_KERNELS):
        pytest.skip(reason)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    native = kernel(Operator.NF4, Cpu().with_kernels({"nf4": candidate_named(Operator.NF4, "native").target}))
    nf4_kernels.assert_unpacks(native, dtype)
    nf4_kernels.assert_multiplies(native, dtype)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_triton_kernels_are_right_in_the_interpreter():
    pytest.importorskip("triton", reason=NO_TRITON)
    command = [sys.executable, nf4_kernels.__file__, "float32", "float16"]  # The interpreter's bf16 is not sound.
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("architecture", TARGETS)
@pytest.mark.sampled(every=21)
def test_the_triton_kernels_compile_and_fit_in_shared_memory(architecture, precision):
    pytest.importorskip("triton", reason=NO_TRITON)
    from tunefork._kernels import nf4_triton

    types = {"codes": "*u8", "scales": "*fp32", "levels": "*fp32", "count": "i32", "output": f"*{precision}"}
    assert_compiles_and_fits(nf4_triton.unpack_kernel, types, {}, nf4_triton.LAUNCH, architecture)
    types |= {"x": f"*{precision}", "output": "*fp32", "ends": "*i32"}
    for shape in (4096, 14336), (32, 5760, 2880):
        sizes = nf4_triton.constants(shape, Precision(precision).dtype) | ({"ends": None} if len(shape) == 2 else {})
        assert_compiles_and_fits(nf4_triton.product_kernel, types, sizes, nf4_triton.LAUNCH, architecture)


def with_kernel(monkeypatch, device, own):
    """`device`, whose NF4 kernel is `own`."""
    for module in ("experts", "trials"):
        monkeypatch.setattr(
            f"tunefork._kernels.{module}.kernel", lambda name, _: own if name is Operator.NF4 else kernel(name, device)
        )
    return device


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize(
    ("chosen", "size", "has_graphs", "unpacked"),
    [
        ([[6, 1], [1, 4], [6, 4]], 16, False, 3),
        ([[7, 0]], 16, False, 2),
        # Without a wait for the device, there is a matrix for each row.
        ([[6, 1], [1, 4], [6, 4]], 16, True, 6),
        # Blocks reach from one matrix into the next.
        ([[6, 1]], 12, False, 8),
    ],
)
def test_experts_without_rows_stay_packed(device, chosen, size, has_graphs, unpacked, is_transposed, monkeypatch):
    counts = []
    counting = Nf4Kernel(lambda packed, dtype: counts.append(packed.shape[0]) or PORTABLE.unpack(packed, dtype))
    own = with_kernel(monkeypatch, choose_device(str(device)).value, counting)
    own.withdraw(Capability.GRAPHS, None if has_graphs else "it has none")
    weight, routing = nf4_kernels.random(torch.float32, 8, size, size), Routing.of(torch.tensor(chosen).to(device), 8)
    rows, stack = nf4_kernels.random(torch.float32, len(routing.tokens), size), Packed.of(weight).to(device)
    found = packed_product(routing, own, rows.to(device), stack.mT if is_transposed else stack)
    matrices = rounded_as_nf4(weight)[sorted(expert for token in chosen for expert in token)]
    torch.testing.assert_close(
        found.cpu(), torch.einsum("ri,roi->ro" if is_transposed else "ri,rio->ro", rows, matrices)
    )
    assert counts == [unpacked]


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize("busy", [[], [1, 3]], ids=str)
def test_experts_whose_rows_are_zeros_stay_packed(device, busy, is_transposed, monkeypatch):
    counts = []
    counting = Nf4Kernel(lambda packed, dtype: counts.append(packed.shape[0]) or PORTABLE.unpack(packed, dtype))
    own = with_kernel(monkeypatch, choose_device(str(device)).value, counting)
    own.withdraw(Capability.GRAPHS, "it has none")
    weight = nf4_kernels.random(torch.float32, 4, 16, 24)
    stack, matrices = Packed.of(weight).to(device), rounded_as_nf4(weight)
    stack, matrices = (stack.mT, matrices.mT) if is_transposed else (stack, matrices)
    rows = torch.zeros(4, 3, matrices.shape[1])
    rows[busy, 1] = nf4_kernels.random(torch.float32, len(busy), matrices.shape[1])
    torch.testing.assert_close(packed_batched_product(own, rows.to(device), stack).cpu(), rows @ matrices)
    assert sum(counts) == len(busy)


@pytest.mark.parametrize("fault", [None, "unpacking", "matrix", "stack"])
def test_a_trial_finds_a_fault_in_each_part_of_a_kernel(fault, monkeypatch):
    def unpack(packed, dtype):
        return PORTABLE.unpack(packed, dtype) * (1.01 if fault == "unpacking" else 1)

    def product(x, packed, ends):
        if ends is None:
            return x @ packed.values(x.dtype) * (1.01 if fault == "matrix" else 1)
        experts = torch.bucketize(torch.arange(len(x)), ends, right=True)
        return (x[:, None] @ packed.values(x.dtype)[experts - int(fault == "stack")]).squeeze(1)

    device = with_kernel(monkeypatch, Cpu(), Nf4Kernel(unpack, product, max_rows=32))
    trial = KernelTrial(Operator.NF4, device, Precision("fp32"), Widths(experts=8, expert_intermediate=48))
    assert (max(gap for _, gap in trial.gaps()) > LIMITS["fp32"]) == bool(fault)
