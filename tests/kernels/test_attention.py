"""Each kernel for a forest's attention, against plain attention on each sequence alone."""

import os
import subprocess
import sys
from pkgutil import resolve_name

import forest_attention
import numpy as np
import pytest
import torch
from forest_attention import SEEDS, assert_right, random_forest
from oracles import relative_gap, sequence
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from triton_targets import NO_TRITON, assert_compiles_and_fits

from benchmarks.children.stand_ins import emulated_varlen
from tunefork._core.forest import build_forest
from tunefork._devices import Capability, Cpu, Precision, choose_device
from tunefork._kernels.attention import flex, varlen
from tunefork._kernels.attention.sdpa import SdpaAttention
from tunefork._kernels.attention.tiles import TiledAttention
from tunefork._kernels.candidates import CANDIDATES, Operator, candidate_named, kernel


@pytest.fixture
def with_emulated_varlen(monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", emulated_varlen)


def test_the_forests_have_branches_and_span_several_tiles():
    forests = [random_forest(seed) for seed in SEEDS]
    assert sum(len(each) > 256 for each in forests) >= 3
    assert sum(sum(map(len, each.paths)) > len(each) + 40 for each in forests) >= 3


@pytest.mark.filterwarnings("ignore:.*[Dd]eprecated")
@pytest.mark.parametrize("candidate", CANDIDATES[Operator.ATTENTION], ids=lambda each: each.name)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_kernel_that_the_device_has_is_right(candidate, precision, device):
    own = choose_device(str(device)).value
    if reason := candidate.why_not(own, precision) or (precision == "bf16" and own.lacks(Capability.BF16)):
        pytest.skip(reason)
    for seed in SEEDS:
        assert_right(resolve_name(candidate.target), seed, own, Precision(precision).dtype)


@pytest.mark.parametrize("name", ["sdpa", "tiles", "native"])
def test_an_offset_that_all_keys_share_costs_no_accuracy_in_bf16(name):
    candidate, forest = candidate_named(Operator.ATTENTION, name), random_forest(3)
    if reason := candidate.why_not(Cpu(), "bf16"):
        pytest.skip(reason)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, len(forest), 64)
    states = [each.bfloat16() for each in (query, key + 40 * torch.randn(64), value)]
    found = resolve_name(candidate.target)(forest, Cpu(), 128)(*states, 0.125, None)
    expected = forest_attention.path_by_path(forest, [each.double() for each in states], 0.125, None)
    assert relative_gap(found.double(), expected) < 6e-3


@pytest.mark.usefixtures("with_emulated_varlen")
@pytest.mark.parametrize("takes_grouped_keys", [False, True])
def test_the_variable_length_call_is_right_by_flashattentions_rule(takes_grouped_keys, monkeypatch):
    monkeypatch.setattr(varlen, "_TAKES_GROUPED_KEYS", takes_grouped_keys)
    for seed in SEEDS:
        assert_right(varlen.VarlenAttention, seed, Cpu())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*[Dd]eprecated")
def test_flexattention_has_the_right_mask_and_skips_no_tile_in_use(monkeypatch):
    def uncompiled(query, key, value, block_mask, **options):
        """Only compiled code skips tiles, so that is done here by the mask."""
        tiles, size = block_mask.to_dense()[0, 0].bool(), block_mask.BLOCK_SIZE[0]
        asking, seen = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
        visible = block_mask.mask_mod(0, 0, asking, seen) & tiles[asking // size, seen // size]
        return functional.scaled_dot_product_attention(query, key, value, visible, **options)

    monkeypatch.setattr(flex, "_compiled", uncompiled)
    for seed in SEEDS:
        assert_right(flex.FlexAttention, seed, Cpu())
    # On a CPU, FlexAttention itself has no backward pass.
    monkeypatch.setattr(flex, "_compiled", flex_attention)
    assert_right(flex.FlexAttention, 2, Cpu(), backward=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The interpreter's bf16 is not sound.
# The first four seeds have every shape of heads and every window.
@pytest.mark.parametrize("seeds", [forest_attention.SEEDS[:4], forest_attention.SEEDS[4:]], ids=str)
@pytest.mark.sampled(every=4)
def test_the_triton_kernels_are_right_in_the_interpreter(dtype, seeds):
    pytest.importorskip("triton", reason=NO_TRITON)
    command = [sys.executable, forest_attention.__file__, dtype, *map(str, seeds)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward_kernel", "query_grad_kernel", "key_grad_kernel"])
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.sampled(every=14)
def test_the_triton_kernels_compile_and_fit_in_shared_memory(name, architecture, head_size):
    pytest.importorskip("triton", reason=NO_TRITON)
    from tunefork._kernels.attention import triton_forest

    function, sizes = getattr(triton_forest, name), triton_forest.constants(32, 8, head_size, torch.bfloat16)
    types = {"count": "i32", "window": "i32", "scale": "fp32", "log_totals": "*fp32", "mean_grads": "*fp32"}
    types |= dict.fromkeys(["starts", "tiles", "end", "positions"], "*i32")
    signature = {each: types.get(each, "*bf16") for each in function.arg_names}
    assert_compiles_and_fits(function, signature, sizes, triton_forest.LAUNCH, architecture)


def kept_for_backward(attention, forest, device):
    """The bytes, as a multiple of those of the queries, keys, values and result."""
    states = [torch.randn(1, heads, len(forest), 16, requires_grad=True) for heads in (4, 2, 2)]
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = attention(forest, device, 0)(*states, None, None)
    return sum(kept.values()) / sum(each.nbytes for each in (*states, output))


@pytest.mark.usefixtures("with_emulated_varlen")
@pytest.mark.parametrize("attention", [SdpaAttention, TiledAttention, varlen.VarlenAttention])
def test_a_shared_prefix_is_not_kept_once_for_each_branch(attention, monkeypatch):
    monkeypatch.setattr(Cpu, "attends_with_grouped_keys", False)
    forest = build_forest([sequence([*range(400), 500 + branch, 7, 8]) for branch in range(16)])
    assert kept_for_backward(attention, forest, Cpu()) <= 1


def test_a_device_whose_sdpa_is_quadratic_gets_tiles():
    forest = build_forest([sequence(np.arange(1024))])
    assert kernel(Operator.ATTENTION, Cpu()) is SdpaAttention
    with sdpa_kernel(SDPBackend.MATH):
        device = Cpu()
        assert kept_for_backward(SdpaAttention, forest, device) > 10
        assert "quadratic" in device.lacks(Capability.FUSED_ATTENTION)
        assert kept_for_backward(kernel(Operator.ATTENTION, device), forest, device) <= 1
