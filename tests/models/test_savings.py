"""Tiles and offloaded activations: the same results in less memory, chosen only when they are needed."""

import weakref

import numpy as np
import pytest
import torch
from families import FAMILIES, family_model, save_family
from oracles import assert_same_training, eager_logprobs, flat, relative_gap, saved_weights, sequence
from ranks import run_on_ranks
from tiny import uneven_records, write_jsonl

import tunefork
from tunefork._checks.cache import CheckCache
from tunefork._checks.fast_paths import FastPathCheck
from tunefork._config import HardwareSettings
from tunefork._devices import Cpu, Precision
from tunefork._devices.planned import PlannedCard
from tunefork._distributed.groups import RankGroup
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._models.fast import savings
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import Savings
from tunefork._models.memory.plan import Demand, choose_plan, fitting_tokens, still_kept
from tunefork._models.policy import Policy
from tunefork._training.loop import Loop

TEXT = np.random.RandomState(0).randint(3, 200, 200)
SEQUENCES = [sequence([*TEXT[:12], *TEXT[20:41]], 5), sequence([*TEXT[:12], *TEXT[60:65]], 12)]
ALL = Savings(True, True, True)


@pytest.fixture
def tiles_run(monkeypatch):
    """Makes tiles small enough for a tiny record, and lists those that run."""
    monkeypatch.setattr(savings, "_FEWEST_TOKENS", 5)
    run, seen = savings.Tiles._run, []
    monkeypatch.setattr(savings.Tiles, "_run", lambda *given: seen.append(given[1]) or run(*given))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every=8)
def test_every_family_equals_the_eager_forward(family, tiles_run):
    model, oracle = family_model(family), family_model(family)
    oracle.set_attn_implementation("eager")
    expected = torch.cat([eager_logprobs(oracle, each.ids, each.trained) for each in SEQUENCES])
    expected.square().sum().backward()
    policy = Policy(model, Cpu(), Precision("fp32"))
    FastPathCheck(policy, Parallel(policy, ALONE), TEXT, CheckCache(None)).choose_paths(plain_only=False).apply(policy)
    policy.zero_grad()
    policy.patches.save_memory(ALL)
    found = policy(SEQUENCES)
    found.square().sum().backward()

    def gradients(module):
        return flat({name: each.grad for name, each in module.named_parameters() if each.grad is not None})

    assert tiles_run
    assert relative_gap(found, expected) < 1e-5
    assert relative_gap(gradients(model), gradients(oracle)) < 2e-5
    with torch.no_grad():
        assert relative_gap(policy(SEQUENCES), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"quantize": "nf4"}),
        ("llama", {"adapter": "dora", "recompute": None, "offload_activations": None}),
        ("qwen3_moe", {"adapter": "none", "router_loss": 0.1}),
        ("qwen3_5_moe", {}),
        ("mixtral", {"plain": True}),
        ("lfm2", {"quantize": "nf4"}),
    ],
    ids=str,
)
@pytest.mark.sampled(every=6)
def test_a_run_is_the_same_with_them(family, options, sft, device, tmp_path, tiles_run):
    job = {"model": save_family(tmp_path, family), "steps": 2, "device": str(device)}
    run = sft(**ALL._asdict() | job | options)
    assert tiles_run
    job |= options
    assert_same_training(run, sft(**job), saved_weights(sft(**job | {"lr": 0, "steps": 1})), abs=1e-6)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_is_the_same_with_them_on_any_mesh(device, tmp_path):
    # One rank's record is too short for tiles.
    records = [{"prompt": "?", "completion": "xz" * length} for length in (350, 2, 290)]
    common = {"data": write_jsonl(tmp_path / "data.jsonl", records), "steps": 2, "lr": 1e-3, "precision": "fp32"}
    dense, mixture = (save_family(tmp_path / x, x, max_position_embeddings=1024) for x in ("mistral", "qwen3_moe"))
    cases = {
        "ddp": ({"model": dense}, {}),
        "fsdp": ({"model": dense, "adapter": "none"}, {"parallel": "fsdp"}),
        "context": ({"model": dense, "quantize": "nf4"}, {"context_parallel": 2}),
        "experts": ({"model": mixture, "adapter": "none"}, {"expert_parallel": 2, "micro_tokens": 1}),
        "both": ({"model": mixture}, {"context_parallel": 2, "expert_parallel": 2}),
    }
    jobs = {
        name: common | job | mesh | ALL._asdict() | {"device": device.type, "out": tmp_path / name}
        for name, (job, mesh) in cases.items()
    }
    for name, run in run_on_ranks(2, device.type, jobs, tmp_path)[0].items():
        alone = common | cases[name][0] | {"device": "cpu"}
        start = saved_weights(tunefork.sft(**alone | {"lr": 0, "steps": 1}, out=tmp_path / f"{name}-start"))
        assert_same_training(run, tunefork.sft(**alone, out=tmp_path / f"{name}-alone"), start, abs=1e-6)


@pytest.mark.parametrize(
    ("longest", "given", "expected"),
    [
        (100, {}, Savings()),
        (200, {}, Savings(True)),
        (300, {}, Savings(True, True)),
        (400, {}, ALL),
        (400, {"recompute": False}, Savings()),
        (300, {"tile_mlps": False}, Savings(True, False, True)),
        (100, {"offload_activations": True}, Savings(True, False, True)),
    ],
    ids=str,
)
def test_each_saving_is_taken_only_where_those_before_it_are_not_enough(longest, given, expected):
    demand, settings = Demand(longest, 10), HardwareSettings(**given)
    assert choose_plan(settings, demand, lambda each: 100 + 100 * sum(each), PlannedCard(1)).savings == expected


@pytest.mark.parametrize("offloads", [False, True])
def test_offloading_frees_the_layers_inputs(offloads):
    policy, inputs = Policy(family_model("llama"), Cpu(), Precision("fp32")), []
    policy.patches.use(FastPath)
    policy.patches.save_memory(Savings(True, True, offloads))
    for layer in policy.layers:
        layer.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    _holds_the_graph = policy(SEQUENCES)
    assert [each() is None for each in inputs] == [offloads] * 2


def test_a_group_of_context_ranks_fits_what_all_of_them_do():
    policy, found = Policy(family_model("llama"), Cpu(), Precision("fp32")), []
    for size in (1, 4):
        policy.context = RankGroup(0, size)
        found.append(fitting_tokens(policy, 10**8, ALL, lambda probe: 9000 + 700 * len(probe) // policy.context.size))
    assert found[1] == 4 * found[0] > 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_sampling_and_a_reference_are_the_same_with_them(llama, records, tmp_path, tiles_run):
    job = {"model": llama, "data": records, "device": "cpu", "precision": "fp32", "steps": 2, "lr": 1e-3, "beta": 0.1}
    job |= {"max_new_tokens": 5, "group_size": 3, "reward": "pattern:[a-m]"}
    run = tunefork.grpo(**job, **ALL._asdict(), out=tmp_path / "tiled")
    assert tiles_run
    start = saved_weights(tunefork.grpo(**job | {"lr": 0, "steps": 1}, out=tmp_path / "start"))
    assert_same_training(run, tunefork.grpo(**job, out=tmp_path / "whole"), start, abs=1e-6)


def test_nothing_is_offloaded_where_that_cannot_help():
    plan = choose_plan(HardwareSettings(offload_activations=True), Demand(9, 9), lambda _: 1, Cpu())
    assert (plan.savings, plan.offload_activations.reason) == (Savings(True, True), "the device's memory is the host's")
    plan = choose_plan(HardwareSettings(), Demand(9, 9), lambda _: 1, PlannedCard(1), "the host is full")
    assert (plan.savings, plan.offload_activations.reason) == (Savings(True, True), "the host is full")


def test_a_flag_on_resume_overrules_the_kept_choices_that_contradict_it(sft):
    assert still_kept(ALL._asdict(), HardwareSettings(recompute=False)) == {}
    assert still_kept(Savings()._asdict(), HardwareSettings(offload_activations=True)) == {"tile_mlps": False}
    with pytest.raises(tunefork.RefusedError, match="leave out --no-recompute"):
        sft(recompute=False, offload_activations=True)


@pytest.mark.slow
def test_running_out_of_memory_takes_each_in_turn_and_a_resumed_run_keeps_them(sft, device, monkeypatch, capsys):
    needed = Savings(True, True, device.type != "cpu")
    run_loop, forward = Loop.run, Policy.forward

    def limited(policy, sequences):
        if policy.patches.savings != needed:
            raise torch.OutOfMemoryError
        return forward(policy, sequences)

    def limited_run(loop, steps_done):
        with monkeypatch.context() as patch:
            patch.setattr(Policy, "forward", limited)
            return run_loop(loop, steps_done)

    monkeypatch.setattr(Loop, "run", limited_run)
    run = sft(epochs=1, data=uneven_records(1), device=str(device))
    tries = [line.rpartition(" ")[2] for line in capsys.readouterr().err.splitlines() if "again with" in line]
    assert tries == ["--recompute.", "--tile-mlps.", "--offload-activations."][: sum(needed)]
    choices = tunefork.resume(run, epochs=2).info["choices"]
    assert [choices[name]["value"] for name in Savings._fields] == list(needed)
    assert "again with" not in capsys.readouterr().err
