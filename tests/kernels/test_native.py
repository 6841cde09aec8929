"""The C++ kernels against their formulas in fp32, and as the default of a run on a CPU."""

import random

import pytest
import torch
from oracles import assert_same_training, column, flat, relative_gap, saved_weights, stopping_after
from paged_attention import SEEDS, assert_right
from torch.nn import functional

import tunefork
from tunefork._devices import Capability, Cpu, Precision
from tunefork._devices.cpu import vector_instructions
from tunefork._kernels.candidates import Operator, Widths, candidate_named
from tunefork._kernels.native import library, pointwise
from tunefork._kernels.native.paged import NativePagedAttention
from tunefork._kernels.native.product import product
from tunefork._kernels.pointwise import Activation
from tunefork._kernels.softmax import Scaling
from tunefork._kernels.trials import KernelTrial

WHY_NOT = Cpu().lacks(Capability.NATIVE_FP32_KERNELS)
WHY_NO_BF16 = Cpu().lacks(Capability.NATIVE_KERNELS)
OPERATORS = [each for each in Operator if each not in (Operator.EXPERTS, Operator.NF4)]
BF16 = {"precision": "bf16", "device": "cpu", "batch_size": 4}

pytestmark = pytest.mark.skipif(bool(WHY_NOT), reason=str(WHY_NOT))
needs_bf16 = pytest.mark.skipif(bool(WHY_NO_BF16), reason=str(WHY_NO_BF16))


@pytest.fixture(
    params=[
        pytest.param(("bf16", "avx512bf16"), marks=needs_bf16),
        ("fp32", None),
        pytest.param(("fp32", "avx512vl"), marks=pytest.mark.slow),
        pytest.param(("fp32", "fma"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def precision(request):
    """Also builds the kernels as for a CPU whose instructions end with the one named."""
    (name, last), own = request.param, vector_instructions()
    if last and last not in own:
        pytest.skip(f"this CPU has no {last}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "vector_instructions", lambda: own[: own.index(last) + 1] if last else own)
        library.library.cache_clear()
        yield Precision(name)
    library.library.cache_clear()


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_decoding_attention_is_right(precision):
    for seed in SEEDS:
        assert_right(NativePagedAttention, seed, Cpu(), precision.dtype)


def kernels_of(run):
    return {name: choice for name, choice in run.info["choices"].items() if name.endswith("_kernel")}


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(
    ("widths", "rows", "threads"),
    [
        (Widths(), 48, 1),
        (Widths(50, 70, 4, 1, 80, 101, has_narrow_values=True), 131, 2),
        (Widths(300, 333, 6, 3, 256, 1000), 200, 2),
    ],
    indirect=["threads"],
)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_kernel_equals_its_formula_within_the_rounding_of_its_result(operator, widths, rows, precision):
    device = Cpu().with_kernels({operator: candidate_named(operator, "native").target})
    gaps = [gap for _, gap in KernelTrial(operator, device, precision, widths).gaps(rows)]
    assert all(gap < (5e-3 if precision.name == "bf16" else 5e-6) for gap in gaps), gaps


def among_nans(values, rng):
    """The same values with either layout, in a larger matrix that would spoil the result if it were read."""
    is_transposed = rng.random() < 0.5
    values = values.T if is_transposed else values
    inside = functional.pad(values, (1, 2, 1, 1), value=torch.nan).contiguous()[1:-1, 1:-2]
    return inside.T if is_transposed else inside


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_a_sum_of_products_of_any_shapes_and_layouts_is_rounded_once(precision):
    rng, dtype = random.Random(0), precision.dtype
    torch.manual_seed(0)

    def whole_numbers(*shape):
        return torch.randint(-8, 9, shape).to(dtype)

    for _ in range(40):
        rows, columns = rng.choice([1, 5, 6, 43, 1601]), rng.choice([1, 16, 41, 64, 391])
        depths = rng.choices([1, 7, 16, 97, 768, 801], k=rng.randint(1, 3))
        terms = [tuple(among_nans(whole_numbers(n, depth), rng) for n in (rows, columns)) for depth in depths]
        scale, bias = rng.choice([1, 0.75]), rng.choice([None, whole_numbers(columns)])
        first, *others = (x.float() @ weight.float().T for x, weight in terms)
        expected = first * scale + sum(others) + (0 if bias is None else bias)
        assert torch.equal(product(Cpu(), terms, scale, bias), expected.to(dtype)), (rows, columns, depths)


def test_a_product_refuses_shapes_that_do_not_fit_and_takes_empty_ones():
    with pytest.raises(ValueError, match="no term of a 2 by 4 sum"):
        product(Cpu(), [(torch.ones(2, 3), torch.ones(4, 3)), (torch.ones(2, 3), torch.ones(5, 3))])
    assert product(Cpu(), [(torch.ones(0, 3), torch.ones(4, 3))]).shape == (0, 4)


@pytest.mark.usefixtures("precision")
def test_every_build_reads_and_writes_bf16():
    torch.manual_seed(0)
    up, gate = torch.randn(2, 3, 21).bfloat16()
    expected = (up.float() * functional.silu(gate.float())).bfloat16()
    assert torch.equal(pointwise.GATE.forward(up, gate, Activation.SILU), expected)


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("activation", Activation)
def test_a_gate_takes_slices_of_a_joined_projection_and_large_values(activation):
    torch.manual_seed(0)
    joined, grad = torch.randn(9, 42) * torch.logspace(-1, 3, 9)[:, None], torch.randn(9, 21)
    up, gate = (each.requires_grad_() for each in joined.chunk(2, 1))
    expected = up * (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh"))
    grads = torch.autograd.grad(expected, [up, gate], grad)
    found = [pointwise.GATE.forward(up, gate, activation), *pointwise.GATE.backward(grad, up, gate, activation)]
    for ours, exact in zip(found, [expected, *grads, expected], strict=True):
        torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("precision")
@pytest.mark.parametrize("scaling", [Scaling(), Scaling(0.25, None, 0.7), Scaling(1, 5)])
def test_the_softmax_takes_a_scale_a_temperature_and_a_cap(scaling):
    torch.manual_seed(0)
    raw, targets = torch.randn(5, 37) * 30, torch.arange(5) * 9
    expected = scaling.logits(raw.clone()).log_softmax(1)[range(5), targets]
    torch.testing.assert_close(pointwise.SOFTMAX.forward(raw.clone(), targets, scaling), expected)
    raw[0, 20] = torch.nan
    assert pointwise.SOFTMAX.forward(raw, targets, scaling).isnan().tolist() == [True, *[False] * 4]


@needs_bf16
@pytest.mark.slow
def test_a_run_in_bf16_takes_them_untimed_follows_the_references_and_resumes_bit_for_bit(sft, tmp_path, monkeypatch):
    monkeypatch.setattr("tunefork._checks.kernel_choice.try_kernels", lambda *_: pytest.fail("kernels were timed"))
    run, reference = sft(**BF16), sft(**BF16, kernels="reference")
    assert {choice["value"] for choice in kernels_of(run).values()} - {"tiles", "torch"} == {"native"}
    assert column(run, "loss") == pytest.approx(column(reference, "loss"), rel=1e-2)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=0.1)
    with stopping_after(2):
        sft(**BF16, out=tmp_path / "run")
    assert relative_gap(flat(saved_weights(tunefork.resume(tmp_path / "run"))), flat(saved_weights(run))) == 0


@pytest.mark.slow
def test_a_run_in_fp32_takes_them_and_trains_as_the_plain_model_does(sft):
    run = sft(device="cpu")
    assert {choice["value"] for choice in kernels_of(run).values()} == {"native"}
    assert_same_training(run, sft(device="cpu", plain=True), saved_weights(sft(device="cpu", lr=0, steps=1)))


@needs_bf16
@pytest.mark.slow
def test_where_the_build_fails_a_run_goes_on_and_says_why(sft, tmp_path, monkeypatch, request):
    library.library()
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    sft(**BF16, steps=1)  # So that the cache has good verdicts, and no build.
    monkeypatch.setenv("CXX", "false")
    library.library.cache_clear()
    request.addfinalizer(library.library.cache_clear)
    kernels = kernels_of(sft(**BF16, steps=1))
    assert (kernels["attention_kernel"]["value"], kernels["norm_kernel"]["value"]) == ("tiles", "eager")
    assert "false cannot build the native kernels" in kernels["norm_kernel"]["reason"]


def test_a_build_that_fails_is_tried_once(tmp_path, monkeypatch, request):
    compiler, calls = tmp_path / "compiler", tmp_path / "calls"
    compiler.write_text(f"#!/bin/sh\necho call >> '{calls}'\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(compiler))
    library.library.cache_clear()
    request.addfinalizer(library.library.cache_clear)
    assert all("cannot build" in candidate_named(operator, "native").why_not_built() for operator in OPERATORS)
    assert calls.read_text() == "call\n"
