import json

import pytest
import torch
from oracles import column, flat, saved_weights, sequence
from tiny import tiny_model
from torch.utils.flop_counter import FlopCounterMode

import tunefork
from tunefork._devices import Cpu, Precision
from tunefork._models.flops import FlopCounter
from tunefork._models.policy import Policy


def test_phases_nest_add_up_and_start_again(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("tunefork._training.tracer.perf_counter", lambda: clock[0])
    tracer = tunefork.Tracer("cpu")
    for _ in range(2):
        with tracer.phase("forward"):
            clock[0] += 1
            with tracer.phase("attention"):
                clock[0] += 2
    clock[0] += 4
    metrics = tracer.collect(flops=50, peak_flops=20)
    assert metrics["phases"] == {"forward": 6, "forward/attention": 4}
    assert (metrics["seconds"], metrics["flops_per_second"], metrics["utilisation"]) == (10, 5, 0.25)
    again = tracer.collect()
    assert (again["phases"], again["seconds"], "utilisation" in again) == ({}, 0, False)


def test_a_phase_that_raises_is_closed(device):
    tracer = tunefork.Tracer(device)
    with pytest.raises(KeyError), tracer.phase("failing"):
        raise KeyError
    with tracer.phase("next"):
        torch.ones(8, device=device).sum()
    assert list(tracer.collect()["phases"]) == ["failing", "next"]


def test_each_step_logs_its_phases_memory_and_rate(sft, device):
    run = sft(device=str(device))
    for line in run.metrics:
        assert list(line["phases"]) == ["data", "forward", "backward", "optimizer"]
        assert 0 < sum(line["phases"].values()) <= line["seconds"]
        assert min(line["peak_memory_bytes"], line["peak_host_memory_bytes"]) > 0
        assert line["utilisation"] == pytest.approx(
            line["flops_per_second"] / run.info["choices"]["peak_flops"]["value"]
        )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_operation_count_matches_torchs_own(family):
    policy, length = Policy(tiny_model(family), Cpu(), Precision("fp32")), 20
    with FlopCounterMode(display=False) as counted:
        policy([sequence(range(length))]).sum().backward()
    # The plain forward also scores the last token, and computes the masked half of attention: 2 layers of width 32.
    waste = 6 * 32 * 320 + 2 * 12 * 32 * (length * (length - 1) // 2)
    assert FlopCounter(policy)([sequence(range(length))]) == counted.get_total_flops() - waste


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 6])
def test_profile_writes_a_trace_and_changes_nothing(sft, device, steps):
    run = sft(device=str(device), profile=True, steps=steps)
    names = [event["name"] for event in json.loads((run.path / "trace.json").read_text())["traceEvents"]]
    assert {"forward", "backward", "aten::index_select"} < set(names)
    assert column(run, "loss") == pytest.approx(column(sft(steps=steps), "loss"), rel=1e-5)


def test_the_run_records_how_far_its_weights_moved(sft):
    run, start = sft(), sft(lr=0, steps=1)
    moved = (flat(saved_weights(run)) - flat(saved_weights(start))).norm()
    assert run.info["update_norm"] == pytest.approx(float(moved), rel=1e-5)
