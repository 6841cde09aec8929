"""`--sampler` against local stand-ins for vLLM. A sample from other weights would show in `sampler_gap`."""

import os
import shutil
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from calling import TOOLS, save_calling_model
from families import save_family
from oracles import column
from tiny import save_tiny_model
from vllm_stand_in import StandIn

import tunefork
from tunefork._core.errors import PreparationError
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.sampling.server import ServerSampler
from tunefork._generation.sampling.server_pool import Member, ServerPool
from tunefork._generation.sampling.server_versions import WholeVersion
from tunefork._generation.sampling.vllm_api import Server
from tunefork._models.merged_copy import rounded_without_bias
from tunefork._objectives.rollout import truncated_weights

PROMPTS = [{"prompt": f"What is {number}?"} for number in range(4)]


@pytest.fixture
def server(llama):
    with closing(StandIn(llama)) as own:
        yield own


@pytest.fixture
def second(llama):
    with closing(StandIn(llama)) as own:
        yield own


def low_ids(completion_ids):
    return [sum(token < 160 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture
def grpo(llama, server, tmp_path_factory):
    def run(method=tunefork.grpo, **settings):
        defaults = {"model": llama, "data": PROMPTS, "sampler": server.url, "steps": 2, "batch_size": 2, "lr": 0.02}
        defaults |= {"group_size": 4, "max_new_tokens": 4, "device": "cpu", "precision": "fp32", "train_tokens": "none"}
        defaults |= {} if method is tunefork.distill else {"reward": low_ids, "workers": 0}
        return method(**{**defaults, "out": tmp_path_factory.mktemp("run"), **settings})

    return run


def after_step(number, action):
    return lambda line: action() if line["step"] == number else None


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, pytest.param({"nproc": 2, "parallel": "fsdp"}, marks=pytest.mark.slow)]
)
def test_the_server_samples_from_each_steps_adapter_and_keeps_none(grpo, server, options):
    run = grpo(steps=3, **options)
    assert (max(column(run, "sampler_gap")) < 1e-5, run.info["update_norm"] > 0.1, server.adapters) == (True, True, {})


@pytest.mark.parametrize(
    ("method", "adapter"),
    [("grpo", "none"), ("ppo", "lora"), pytest.param("grpo", "lora", marks=pytest.mark.exhaustive)],
)
def test_with_a_lag_the_servers_draw_from_the_weights_before_the_update(grpo, server, second, method, adapter):
    """So the second rollout is that of a run whose weights never change."""
    asked, settings = [], {"method": getattr(tunefork, method), "adapter": adapter, "updates_per_rollout": 1}
    settings |= {"sampler": [server.url, second.url], "schedule": "constant", "warmup": 0, "lr": 5e-3}

    def noting(completion_ids):
        asked.append(completion_ids)
        return low_ids(completion_ids)

    lagged = grpo(reward=noting, rollout_lag=1, steps=3, **settings)
    grpo(reward=noting, steps=2, **settings | {"lr": 0})
    first, *later = column(lagged, "sampler_gap")
    assert asked[:2] == asked[3:]
    assert first < 1e-5 < 1e-3 < min(later)


def test_a_gap_between_the_engines_is_logged_and_weighs_the_gradient(grpo, server):
    (exact,) = grpo(steps=1).metrics
    server.shift = 0.05
    (shifted,) = grpo(steps=1).metrics
    assert (shifted["sampler_gap"], shifted["grad_norm"] / exact["grad_norm"]) == pytest.approx(
        (0.05, 0.95123), rel=1e-3
    )
    weights, truncated = truncated_weights(torch.tensor([0.5, 1.5, 30]).log())
    assert (weights.tolist(), int(truncated)) == (pytest.approx([0.5, 1.5, 2]), 1)


def test_distill_weighs_a_position_by_the_tokens_before_it(grpo, server, tmp_path):
    options = {"teacher": save_tiny_model(tmp_path, "qwen2"), "on_policy": True, "steps": 1}
    losses = []
    for server.shift in (0, 0.05):
        losses += [column(grpo(tunefork.distill, max_new_tokens=most, **options), "loss")[0] for most in (1, 4)]
    assert (losses[2] / losses[0], losses[3] / losses[1]) == (pytest.approx(1), pytest.approx(0.93, abs=0.02))


@pytest.mark.parametrize("lag", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_episodes_with_tools_run_on_the_server(grpo, server, tmp_path, lag):
    server.base = save_calling_model(tmp_path / "model")
    (tmp_path / "tools.py").write_text(TOOLS)
    episodes = {"tools": tmp_path / "tools.py", "max_new_tokens": 300, "max_turns": 3, "workers": None}
    run = grpo(model=server.base, **episodes, steps=1 + lag, rollout_lag=lag, lr=0)
    assert (min(column(run, "turns")) > 1, max(column(run, "sampler_gap")) < 1e-5) == (True, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base": "other"}, "must serve the base"),
        ({"label": "step-7"}, "replaced its base's weights"),
        ({"context": 8}, "--max-model-len"),
        (
            {"fault": lambda route: route == "load_lora_adapter" and (404, "")},
            "LORA_UPDATING=1 .* --max-lora-rank 8 --api-server-count 1",
        ),
        ({"fault": lambda route: route == "completions" and (200, {"choices": [{"index": 0}]})}, "token_ids"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_refused(grpo, server, second, tmp_path, change, words):
    vars(second).update({"base": save_tiny_model(tmp_path, initializer_range=0.2)} if "base" in change else change)
    with pytest.raises(tunefork.RefusedError, match=f"{second.url} .*{words}"):
        grpo(sampler=[server.url, second.url], rank=3)


def test_an_absent_server_is_refused(grpo, server, second):
    second.close()
    with pytest.raises(tunefork.RefusedError, match=f"No vLLM server answers at --sampler {second.url}"):
        grpo(sampler=[server.url, second.url])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temperature": 2.5}, "--temperature of at most 2"),
        ({"sampler": ["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"]}, "given twice"),
        ({"modules_to_save": "lm_head"}, "no longer tied"),
    ],
)
def test_what_a_server_cannot_do_is_refused_and_leaves_it_alone(grpo, server, options, words):
    with pytest.raises(tunefork.RefusedError, match=words):
        grpo(**options)
    assert server.label == "default"


def longer(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


FSDP = {"nproc": 2, "parallel": "fsdp"}


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"quantize": "nf4"}),
        longer("llama", {"adapter": "dora", "train_tokens": "<|im_start|>", "modules_to_save": "norm"}),
        longer("llama", {"rank_pattern": "q_proj=2"}),
        longer("llama", {"adapter": "eva"}),
        longer("qwen2", {"modules_to_save": "lm_head", "train_tokens": "<|im_start|>"}),
        longer("qwen3_moe", {}),
        longer("qwen3_moe", {"adapter": "none"}),
        longer("gpt2", {"adapter": "dora", "quantize": "nf4"}),
        longer("gemma3", {"adapter": "dora", "train_tokens": "<|im_start|>"}),
        *(longer(family, {}) for family in ("mixtral", "deepseek_v3", "gpt_oss", "granitemoehybrid")),
        longer("gpt_oss", {"quantize": "nf4"}),
        longer("llama", {"adapter": "none", **FSDP}),
        longer("llama", {"adapter": "dora", "quantize": "nf4", "train_tokens": "<|im_start|>", **FSDP}),
        longer("qwen3_moe", {"quantize": "nf4", "expert_parallel": 2, **FSDP}),
        longer("llama", {"adapter": "dora", "nproc": 2, "parallel": "ddp"}),
    ],
)
def test_what_is_no_plain_lora_reaches_the_server_whole(grpo, server, tmp_path, family, options):
    server.base = save_family(tmp_path / "model", family)
    (folder := tmp_path / "shared").mkdir()
    run = grpo(model=server.base, sampler_folder=folder, **options)
    assert max(column(run, "sampler_gap")) < 1e-5
    assert (run.info["update_norm"] > 0.1, server.reloads, list(folder.iterdir())) == (True, 3, [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_too_small_for_half_precision_survives_on_average(dtype):
    base = torch.randn(1100, 1000, generator=torch.Generator().manual_seed(1)).to(dtype)
    merged = base.float() * (1 + 5e-5)
    kept = (rounded_without_bias(merged, dtype).double() - base.double()) * base.sign()
    assert float(kept.sum() / base.double().abs().sum()) == pytest.approx(5e-5, rel=0.05)
    assert (merged.to(dtype).equal(base), rounded_without_bias(base.float(), dtype).equal(base)) == (True, True)


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_no_rollout_is_lost_or_stale_when_one_of_two_servers_is_killed_and_restarted(grpo, server, second, adapter):
    answered = []

    def die_in_a_request(route):
        if route == "completions":
            second.close()
            return "silence"
        return None

    def after(line):
        answered.append(len(second.prompts))
        if line["step"] == 1:
            second.fault = die_in_a_request
        if line["step"] == 3:
            second.fault = lambda _: None
            second.start()
            # The rollout lasts until the restarted server has been given the weights.
            server.fault = lambda route: route == "completions" and not second.has_loaded.wait(20)

    options = {"adapter": adapter, "steps": 5, "batch_size": 4, "group_size": 2, "max_new_tokens": 2}
    run = grpo(sampler=[server.url, second.url], callbacks=after, **options)
    # One request is the start-up check's, and a step has four.
    assert (answered[:3], answered[4] - answered[3]) == ([3, 3, 3], 2)
    assert max(column(run, "sampler_gap")) < 1e-5
    assert (len(server.prompts) + len(second.prompts), min(column(run, "grad_norm")[:4]) > 0) == (2 + 5 * 4, True)


@pytest.mark.parametrize("moment", ["completions", longer("final label"), longer("collective_rpc"), longer("resume")])
def test_a_restart_that_drops_no_connection_gives_no_stale_rollout(grpo, server, moment):
    restarts = []

    def fault(route):
        is_final = route == "update_weight_version" and server.label.endswith("loading")
        if not restarts and moment == ("final label" if is_final else route):
            restarts.append(server.forget())

    run = grpo(adapter="none", callbacks=after_step(1, lambda: vars(server).update(fault=fault)))
    assert (len(restarts), max(column(run, "sampler_gap")) < 1e-5) == (1, True)


@pytest.mark.exhaustive
def test_a_server_that_another_run_takes_is_left_to_it(grpo, server, second, capfd):
    def take(route):
        if route == "completions":
            second.forget()
            second.label = "tunefork-elsewhere"

    callback = after_step(1, lambda: vars(second).update(fault=take))
    run = grpo(adapter="none", steps=3, sampler=[server.url, second.url], callbacks=callback)
    assert (max(column(run, "sampler_gap")) < 1e-5, second.label) == (True, "tunefork-elsewhere")
    said = " ".join(capfd.readouterr().err.split())
    assert ("start them again before any other use" in said, f"{second.url} is left out" in said) == (True, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"label": f"tunefork-{socket.gethostname()}-{os.getppid()}-{'a' * 32}-4"}, f"process {os.getppid()} is using"),
        ({"label": "step-7"}, "another trainer"),
        ({"base": "other"}, "would replace those weights"),
        ({"fault": lambda route: route == "weight_info" and (404, "")}, "VLLM_SERVER_DEV_MODE=1"),
    ],
)
def test_a_server_whose_weights_are_not_ours_to_replace_is_refused(grpo, server, tmp_path, change, words):
    vars(server).update({"base": save_tiny_model(tmp_path, initializer_range=0.2)} if "base" in change else change)
    with pytest.raises(tunefork.RefusedError, match=words):
        grpo(adapter="none")
    assert server.reloads == 0


def test_whole_weights_are_private_and_the_server_is_given_back(grpo, server, llama, tmp_path, monkeypatch):
    modes, reload = [], server.collective_rpc
    server.base = shutil.copytree(llama, tmp_path / "under another name")
    server.collective_rpc = lambda body: (
        modes.append(Path(body["kwargs"]["weights_path"]).stat().st_mode) or reload(body)
    )
    monkeypatch.setenv("VLLM_API_KEY", "key\n")
    grpo(adapter="none", steps=1)
    assert ({mode & 0o077 for mode in modes}, server.label) == ({0}, "tunefork-finished")


@pytest.mark.parametrize("adapter", ["none", longer("lora")])
def test_a_block_keeps_its_weights_and_groups_and_is_left_at_once(grpo, server, second, monkeypatch, adapter):
    def request(group, *turn):
        return SamplingRequest(np.array([group + 5, 7], np.int32), (0, 0, group, 0, *turn), 2)

    def logprobs(future):
        return [each.logprobs.tolist() for each in future.result(30)]

    def in_place_of_training(sampler, text_ids):
        check(sampler, text_ids)
        held = threading.Event()
        with sampler.with_one_policy():
            futures = [sampler.submit(request(group, turn)) for group in range(2) for turn in range(3)]
            first, *_ = map(logprobs, futures)
            assert sorted(each.prompts[1:] for each in (server, second)) == [[[5, 7]] * 3, [[6, 7]] * 3]
            for weight in sampler._policy.trainable().values():
                weight.data.add_(1)
            server.forget()
            second.forget()
            assert logprobs(sampler.submit(request(0, 0))) == first
            server.fault = second.fault = lambda route: route == "completions" and held.wait(30) and "silence"
            abandoned = sampler.submit(request(3))
        held.set()
        assert {type(each.exception(0)) for each in (abandoned, sampler.submit(request(4)))} == {PreparationError}
        raise tunefork.RefusedError("That is all.")

    check = ServerSampler.check
    monkeypatch.setattr(ServerSampler, "check", in_place_of_training)
    with pytest.raises(tunefork.RefusedError, match="That is all"):
        grpo(adapter=adapter, sampler=[server.url, second.url])


def test_another_host_waits_for_a_server_that_has_the_weights_and_loads_none(server, second, llama):
    version, members = WholeVersion("tunefork-run", 0, str(llama)), [Member(Server(s.url)) for s in (server, second)]
    with closing(ServerPool(members, version, lambda asked, *_: asked.url, timeout=4, remove=None)) as pool:
        futures = [pool.submit(SamplingRequest(np.array([5]), (0, 0, group, 0), 1)) for group in range(2)]
        version.load(members[1].server, 10)  # As rank 0 would, which cannot reach the other server.
        assert ([each.result(10) for each in futures], server.reloads) == ([second.url] * 2, 0)


@pytest.mark.exhaustive
def test_a_server_that_starts_again_gets_the_adapter_again(grpo, server):
    faults = []

    def fault(route):
        if route == "completions" and faults:
            server.adapters.clear()
            time.sleep(4.2 if len(faults) == 1 else 0)  # It stalls.
            return faults.pop()
        return None

    server.fault = fault
    run = grpo(sampler_timeout=8, callbacks=after_step(1, lambda: faults.extend(["silence", (503, "busy")])))
    assert (faults, column(run, "grad_norm")) == ([], column(grpo(), "grad_norm"))


@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.sampled(every=2)
def test_a_server_that_dies_or_stalls_makes_the_run_save_and_stop(grpo, server, tmp_path, stalls):
    mended = threading.Event()

    def fault(route):
        return route == "completions" and (mended.wait(3 * stalls) or True) and "silence"

    with pytest.raises(tunefork.RunFailedError, match=r"did not answer in time.*tunefork resume"):
        grpo(out=tmp_path, sampler_timeout=2, callbacks=after_step(1, lambda: vars(server).update(fault=fault)))
    server.fault = lambda _: None
    mended.set()
    assert column(tunefork.resume(tmp_path, sampler=server.url, sampler_timeout=60), "grad_norm") == column(
        grpo(), "grad_norm"
    )
