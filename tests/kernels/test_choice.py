"""A kernel is used only where it is right, and of those the fastest."""

import re
from dataclasses import replace

import pytest
import torch
from oracles import assert_same_training, column, flat, saved_weights, stopping_after
from tiny import save_tiny_model

import tunefork
from tunefork import RefusedError
from tunefork._checks import kernels, supervisor
from tunefork._checks.kernels import Outcome, fastest, try_kernels
from tunefork._checks.probes.catalogue import run_probe
from tunefork._config.types import KERNEL_NAMES
from tunefork._devices import Capability, Cpu, Precision, choose_device
from tunefork._kernels.attention.tiles import TiledAttention
from tunefork._kernels.candidates import CANDIDATES, Candidate, Operator, Widths
from tunefork._kernels.compiled import Fused
from tunefork._kernels.trials import LIMITS, KernelTrial, Tree

EAGER = CANDIDATES[Operator.NORM][0]
POINTWISE = [Operator.NORM, Operator.ROTARY, Operator.GATE, Operator.HEAD]


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))


def planted(name):
    return Candidate(name.lower(), f"planted_kernels:{name}")


def kernels_of(run):
    return {name: choice for name, choice in run.info["choices"].items() if name.endswith("_kernel")}


def test_the_flag_knows_every_kernel():
    assert {operator: tuple(each.name for each in own) for operator, own in CANDIDATES.items()} == KERNEL_NAMES


def test_a_later_kernel_needs_a_clear_lead():
    assert fastest([Outcome("first", 1.0), Outcome("level", 0.95), Outcome("wrong", reason="it is")]) == "first"
    assert fastest([Outcome("first", 1.0), Outcome("ahead", 0.8)]) == "ahead"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.sampled(every=2)
def test_a_wrong_a_slow_a_crashing_a_hanging_and_an_absent_kernel_all_lose(precision, capsys):
    names = ["WRONG", "SLOW", "CRASHING", "ABSENT", *["HANGING"] * (precision == "fp32")]
    candidates = {Operator.NORM: [*map(planted, names), EAGER]}
    outcomes = try_kernels(Cpu(), Precision(precision), Widths(), candidates, time_limit=8)[Operator.NORM]
    assert fastest(outcomes) == "eager"
    wrong, slow, crashing, absent, *hanging, eager = outcomes
    assert "the gradient of input 1" in wrong.reason
    assert slow.seconds > eager.seconds
    assert "ended its process" in crashing.reason
    assert "ABSENT" in absent.reason
    assert all("hung" in each.reason for each in hanging)
    capsys.readouterr()
    assert try_kernels(Cpu(), Precision(precision), Widths(), candidates)[Operator.NORM] == outcomes
    assert "Trying" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("operator", POINTWISE)
def test_the_formulas_that_are_compiled_are_right(operator, precision, monkeypatch):
    monkeypatch.setattr(Fused, "compiled", property(lambda fused: fused.formula))
    device = Cpu()
    device.kernels = {operator: CANDIDATES[operator][1].target}
    assert (
        max(gap for _, gap in KernelTrial(operator, device, Precision(precision), Widths()).gaps()) < LIMITS[precision]
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*[Dd]eprecated")
def test_a_compiled_kernel_is_right_and_serves_any_number_of_rows(device):
    own = choose_device(str(device)).value
    if reason := own.lacks(Capability.COMPILER):
        pytest.skip(reason)
    own.kernels = {Operator.GATE: CANDIDATES[Operator.GATE][1].target}
    trial = KernelTrial(Operator.GATE, own, Precision("fp32"), Widths())
    assert max(gap for _, gap in trial.gaps(300)) < LIMITS["fp32"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert max(gap for _, gap in trial.gaps(77)) < LIMITS["fp32"]


@pytest.mark.filterwarnings("ignore:.*[Dd]eprecated")
def test_a_second_width_is_compiled_as_fixed_too(monkeypatch):
    shapes, compile = [], torch.compile

    def note(graph, inputs):
        shapes.extend(node.meta["example_value"].shape for node in graph.graph.nodes if node.op == "call_function")
        return graph

    monkeypatch.setattr(torch, "compile", lambda formula, options, **own: compile(formula, backend=note, **own))
    fused = Fused(lambda x: x * 2)
    for size in ((5, 8), (7, 8), (5, 16)):
        fused(torch.ones(size))
    assert [(type(rows), type(width)) for rows, width in shapes] == [(torch.SymInt, int)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
@pytest.mark.sampled(every=2)
def test_other_kernels_give_the_same_training(family, adapter, sft, tmp_path, monkeypatch):
    monkeypatch.setattr(Fused, "compiled", property(lambda fused: fused.formula))
    monkeypatch.setattr("tunefork._checks.kernel_choice.try_kernels", _all_level)
    monkeypatch.setattr(Cpu, "why_no_compiler", lambda _: None)
    pins = {"attention": "tiles", "product": "torch", **dict.fromkeys(POINTWISE, "compiled")} | (
        {"experts": "loop"} if "moe" in family else {}
    )
    common = {"model": save_tiny_model(tmp_path / "model", family), "adapter": adapter}
    run = sft(**common, kernels=",".join(f"{operator}={name}" for operator, name in pins.items()))
    assert {name: choice["value"] for name, choice in kernels_of(run).items()} == {
        f"{operator}_kernel": name for operator, name in pins.items()
    }
    assert_same_training(run, sft(**common, plain=True), saved_weights(sft(**common, lr=0, steps=1)))


def _all_level(device, precision, widths, candidates, tree):
    return {operator: [Outcome(each.name, 1.0) for each in own] for operator, own in candidates.items()}


def test_a_short_run_times_nothing(sft, monkeypatch):
    monkeypatch.setattr(Cpu, "best_known_kernels", lambda *_: ())
    assert {choice["reason"] for choice in kernels_of(sft(steps=1)).values()} == {
        "the run is too short to repay timing the others"
    }


@pytest.mark.slow
def test_kernels_are_tried_before_the_run_has_used_its_device(sft, device, monkeypatch):
    simulator = torch.get_device_module(device.type)
    if not hasattr(simulator, "operator_calls"):
        pytest.skip("only the simulator counts its operators")
    before = simulator.operator_calls()

    def in_exclusive_mode(subject, tasks, time_limit):
        if simulator.operator_calls() > before:
            raise supervisor.NoStartError("the device is taken", tasks)
        return supervisor.run_probes(subject, tasks, time_limit)

    monkeypatch.setattr(kernels, "run_probes", in_exclusive_mode)
    monkeypatch.setattr(type(choose_device(str(device)).value), "saturating_tokens", 256)
    run = sft(device=device.type, precision="auto", steps=1, kernels="fastest")
    assert re.match(r"sdpa [\d.]+ ms; tiles [\d.]+ ms", kernels_of(run)["attention_kernel"]["reason"])


@pytest.mark.slow
def test_where_no_child_reaches_the_device_a_pin_is_checked_in_the_run_itself(sft, monkeypatch):
    def taken(subject, tasks, time_limit):
        raise supervisor.NoStartError("the device is taken", tasks)

    monkeypatch.setattr(kernels, "run_probes", taken)
    assert kernels_of(sft(steps=1, kernels="attention=tiles"))["attention_kernel"]["value"] == "tiles"
    monkeypatch.setitem(CANDIDATES, Operator.NORM, [EAGER, replace(planted("WRONG"), name="compiled")])
    with pytest.raises(RefusedError, match="norm=compiled cannot be used here: the gradient of input 1"):
        sft(steps=1, kernels="norm=compiled")


@pytest.mark.slow
def test_attention_is_timed_on_the_records_that_hold_most_tokens(tmp_path, monkeypatch):
    class TimedError(Exception):
        pass

    def time_here(subject, tasks, time_limit):
        run_probe(next(task for task in tasks if "tiles" in task.name), Cpu(), subject)
        raise TimedError

    forests, attend = [], TiledAttention._attend
    monkeypatch.setattr(TiledAttention, "_attend", lambda own, *rest: forests.append(own._forest) or attend(own, *rest))
    monkeypatch.setattr(kernels, "run_probes", time_here)
    # One token for each letter.
    pairs = [{"prompt": "x" * size, "chosen": "z" * size, "rejected": "q" * size} for size in (1000, *range(4, 9))]
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=4096)
    with pytest.raises(TimedError):
        tunefork.dpo(model=model, data=pairs, device="cpu", precision="fp32", kernels="fastest", out=tmp_path / "run")
    assert ([len(path) for path in forests[-1].paths], len(forests[-1])) == ([2048, 2048], 3072)


def test_a_tree_too_large_to_time_loses_branches_and_then_length():
    limit = 8 * Cpu.saturating_tokens
    assert Tree(100, 1000, 64).for_timing(Cpu()) == (128, 1024, (limit - 128) // 1024)
    assert Tree(0, 100_000, 1).for_timing(Cpu()) == (0, limit, 1)


@pytest.mark.slow
def test_a_run_without_a_compiler_takes_the_fastest_of_the_rest_and_says_why(sft, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setitem(CANDIDATES, Operator.NORM, [planted("SLOW"), planted("WRONG"), *CANDIDATES[Operator.NORM]])
    choice = kernels_of(sft(steps=1, kernels="fastest"))["norm_kernel"]
    assert choice["value"] == "eager"
    assert all(words in choice["reason"] for words in ("slow 5", "wrong is out", "no C++ compiler"))


@pytest.mark.slow
def test_a_kernel_that_passes_alone_and_fails_in_the_model_is_not_used(sft, monkeypatch, capsys):
    faulty = replace(planted("WRONG_IN_A_MODEL"), name="compiled")
    monkeypatch.setitem(CANDIDATES, Operator.NORM, [replace(planted("SLOW"), name="eager"), faulty])
    monkeypatch.setenv("CXX", "no-such-compiler")
    choice = kernels_of(sft(steps=1, kernels="fastest"))["norm_kernel"]
    assert choice["value"] == "eager"
    assert "differ from the plain forward" in choice["reason"]
    assert "The norm kernel compiled is out" in capsys.readouterr().err
    with pytest.raises(RefusedError, match="norm=compiled cannot be used here"):
        sft(steps=1, kernels="norm=compiled")


@pytest.mark.slow
def test_a_resumed_run_keeps_its_kernels_and_every_bit(sft, tmp_path, monkeypatch):
    def timings(winner):
        def try_kernels(device, precision, widths, candidates, tree):
            return {
                operator: [Outcome(each.name, 0.1 if each.name == winner else 1.0) for each in own]
                for operator, own in candidates.items()
            }

        monkeypatch.setattr("tunefork._checks.kernel_choice.try_kernels", try_kernels)

    monkeypatch.setenv("CXX", "no-such-compiler")
    settings, calls, attend = {"batch_size": 4, "kernels": "fastest"}, [], TiledAttention._attend
    monkeypatch.setattr(TiledAttention, "_attend", lambda *arguments: calls.append(1) or attend(*arguments))
    timings("tiles")
    whole = sft(**settings)
    with stopping_after(2):
        sft(**settings, out=tmp_path / "run")
    monkeypatch.setattr("tunefork._checks.kernel_choice.try_kernels", lambda *_, **__: pytest.fail("timed again"))
    calls.clear()
    resumed = tunefork.resume(tmp_path / "run")
    assert calls
    assert kernels_of(resumed)["attention_kernel"]["value"] == "tiles"
    assert column(resumed, "loss") == column(whole, "loss")
    assert torch.equal(flat(saved_weights(resumed)), flat(saved_weights(whole)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kernels": "quick"}, "auto, reference, fastest"),
        ({"kernels": "attention=flash"}, "sdpa, tiles, varlen"),
        ({"kernels": "attention=triton"}, "no kernel compiler"),
        ({"kernels": "attention=varlen"}, "no fp32 kernel"),
        ({"kernels": "attention=tiles", "plain": True}, "--plain uses none"),
    ],
)
def test_a_pin_that_cannot_be_met_is_refused(sft, settings, cause):
    with pytest.raises(RefusedError, match=cause):
        sft(**settings)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"kernels": "attention=varlen"}, "no fp32 kernel"), ({"offload": True}, "--offload")]
)
def test_a_refusal_does_not_wait_for_the_trials(sft, monkeypatch, settings, cause):
    monkeypatch.setattr("tunefork._checks.kernel_choice._SECONDS_TO_COMPILE", 0)
    monkeypatch.setattr("tunefork._checks.kernel_choice.try_kernels", lambda *_, **__: pytest.fail("they were tried"))
    with pytest.raises(RefusedError, match=cause):
        sft(**settings, device="cpu", parallel="fsdp")
