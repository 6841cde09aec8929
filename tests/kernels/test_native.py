"""The C++ kernels against their formulas in fp32, and as the default of a run in bf16."""

import pytest
import torch
from oracles import column, flat, relative_gap, saved_weights, stopping_after
from torch.nn import functional

import tunefork
from tunefork._devices import Capability, Cpu, Precision
from tunefork._kernels.candidates import Operator, Widths, candidate_named
from tunefork._kernels.native import library, pointwise
from tunefork._kernels.pointwise import Activation
from tunefork._kernels.softmax import Scaling
from tunefork._kernels.trials import KernelTrial

WHY_NOT = Cpu().lacks(Capability.NATIVE_KERNELS)
OPERATORS = [each for each in Operator if each not in (Operator.EXPERTS, Operator.NF4)]
BF16 = {"precision": "bf16", "device": "cpu", "batch_size": 4}

pytestmark = pytest.mark.skipif(bool(WHY_NOT), reason=str(WHY_NOT))


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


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
def test_a_kernel_equals_its_formula_within_the_rounding_of_its_result(operator, widths, rows):
    device = Cpu().with_kernels({operator: candidate_named(operator, "native").target})
    assert max(gap for _, gap in KernelTrial(operator, device, Precision("bf16"), widths).gaps(rows)) < 5e-3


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


@pytest.mark.parametrize("scaling", [Scaling(), Scaling(0.25, None, 0.7), Scaling(1, 5)])
def test_the_softmax_takes_a_scale_a_temperature_and_a_cap(scaling):
    torch.manual_seed(0)
    raw, targets = torch.randn(5, 37) * 30, torch.arange(5) * 9
    expected = scaling.logits(raw.clone()).log_softmax(1)[range(5), targets]
    torch.testing.assert_close(pointwise.SOFTMAX.forward(raw.clone(), targets, scaling), expected)
    raw[0, 20] = torch.nan
    assert pointwise.SOFTMAX.forward(raw, targets, scaling).isnan().tolist() == [True, *[False] * 4]


@pytest.mark.slow
def test_a_run_in_bf16_takes_them_untimed_follows_the_references_and_resumes_bit_for_bit(sft, tmp_path, monkeypatch):
    monkeypatch.setattr("tunefork._checks.kernel_choice.try_kernels", lambda *_: pytest.fail("kernels were timed"))
    run, reference = sft(**BF16), sft(**BF16, kernels="reference")
    assert {choice["value"] for choice in kernels_of(run).values()} - {"tiles"} == {"native"}
    assert column(run, "loss") == pytest.approx(column(reference, "loss"), rel=1e-2)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=0.1)
    with stopping_after(2):
        sft(**BF16, out=tmp_path / "run")
    assert relative_gap(flat(saved_weights(tunefork.resume(tmp_path / "run"))), flat(saved_weights(run))) == 0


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
