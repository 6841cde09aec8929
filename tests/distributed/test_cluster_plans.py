"""The dry run for several ranks, and the mesh that it and a run choose."""

import json
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from oracles import assert_same_training, column, saved_weights
from ranks import run_on_ranks
from safetensors.torch import load_file
from tiny import save_tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoConfig

import tunefork
from tunefork._commands.dry_run import print_plan
from tunefork._devices import Cpu, Precision
from tunefork._job import mesh_choice
from tunefork._job.forecast import Cluster
from tunefork._job.launching import read_training_job
from tunefork._models.memory.live_bytes import LiveBytes
from tunefork._objectives.sft import SftSettings

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN_235B = {
    **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 94, "head_dim": 128},
    **{"num_attention_heads": 64, "num_key_value_heads": 4},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
}
SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "max_position_embeddings": 4096}
# Every token meets every expert, so the routing is as balanced as a plan takes it to be.
EXPERTS = SMALL | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}


def records_of(tokens, count):
    """The tokenizer merges none of these letters. Nearly every token trains."""
    letters = np.random.default_rng(0).choice(list("xzqj"), (count, 16))
    return [{"prompt": "".join(row), "completion": "x" * (tokens - 16)} for row in letters]


def plan_for(config, folder, tokens, count, **settings):
    """From a config, without weights. `pytest -s` shows the plans that docs/reference/dry-run.md gives."""
    AutoConfig.for_model(**config, max_position_embeddings=2**19).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    data = write_jsonl(folder / "data.jsonl", records_of(tokens, count))
    plan = tunefork.sft(model=folder, data=data, batch_size=count, dry_run=True, **{"memory": "80GB"} | settings)
    print_plan(plan)
    assert plan["largest_pass_tokens"] >= tokens
    assert not dist.is_initialized()
    return plan


def test_a_storage_that_is_resized_is_followed():
    live, older = LiveBytes(), torch.empty(0)
    with live.counting():
        made = torch.empty(100)
        made.untyped_storage().resize_(0)
        older.untyped_storage().resize_(40)
        assert (live.now, live.take_peak()) == (40, 400)
        made.untyped_storage().resize_(400)
        del older
    made.untyped_storage().resize_(0)
    assert (live.now, live.take_peak()) == (400, 440)


@pytest.mark.slow
def test_the_bytes_of_a_step_and_of_a_checkpoint_are_those_of_the_weights(sft, tmp_path):
    model = save_tiny_model(tmp_path, num_hidden_layers=7, vocab_size=512)
    weights = sum(each.numel() for each in load_file(model / "model.safetensors").values())
    hook, data = sys.excepthook, records_of(30, 16)
    cluster = {"dry_run": True, "memory": "80GB", "nproc": 4, "nodes": 2, "batch_size": 16, "micro_tokens": 1}
    plan = sft(model=model, data=data, adapter="none", parallel="fsdp", shard_size=4, **cluster)
    assert plan["checkpoint_bytes"] == 12 * weights
    # Each of two micro-batches gathers twice and scatters once among four. Two replicas then sum their quarters.
    assert plan["sent_bytes"] == {
        "weights": 2 * 2 * 3 * weights,
        "gradients": 2 * 3 * weights + weights,
        "activations": 0,
    }
    assert json.loads(json.dumps(plan)) == plan
    assert (dist.is_initialized(), sys.excepthook) == (False, hook)


@pytest.mark.slow
def test_a_run_that_plainly_fits_is_not_traced(llama, records):
    job, _ = read_training_job("sft", SftSettings(model=str(llama), data=records))
    choice = mesh_choice.choose_mesh(job, Cpu(), Precision("fp32"), Cluster(4, 4, 10**9), pytest.fail)
    assert (choice.value, choice.reason) == (job.settings, "it fits with much to spare")


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "plain"), [("bf16", False), ("fp32", False), ("bf16", True)])
def test_a_resumed_run_keeps_its_mesh_only_at_the_same_precision_and_paths(llama, records, precision, plain):
    job, _ = read_training_job("sft", SftSettings(model=str(llama), data=records, plain=plain))
    earlier = {
        "device": {"name": Cpu().name, "count": 4},
        "layout": {"parallel": "fsdp", "context_parallel": 2, "plain": False},
        "choices": {"precision": {"value": "bf16"}},
    }
    kept = mesh_choice._kept(job, Cpu(), Precision(precision), Cluster(4, 4, 10**9), earlier)
    assert (kept and kept.value.context_parallel) == (2 if (precision, plain) == ("bf16", False) else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context_parallel": 8}, "8 does not divide its 4 attention heads"),
        ({"nodes": 8}, "leaves 56 of the 64 ranks idle"),
        ({"expert_parallel": 2}, "it is not a mixture of experts"),
        ({"context_parallel": 2, "plain": True}, "needs the flat prefix forest"),
    ],
    ids=str,
)
def test_a_plan_refuses_what_the_run_would(sft, settings, cause):
    with pytest.raises(tunefork.RefusedError, match=cause):
        sft(**{"dry_run": True, "memory": "80GB", "nproc": 8} | settings)
    assert not dist.is_initialized()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "tokens", "settings", "mesh"),
    [
        (LLAMA_8B, 2000, {}, ("ddp", 1, 1)),
        (LLAMA_8B, 2000, {"adapter": "none"}, ("fsdp", 1, 1)),
        (LLAMA_8B, 2000, {"adapter": "none", "optimizer": "muon"}, ("ddp", 1, 1)),
        (LLAMA_8B, 200_000, {}, ("fsdp", 2, 1)),
        (QWEN_235B, 2000, {"quantize": "nf4", "memory": "32GB"}, ("fsdp", 1, 8)),
    ],
    ids=["it fits", "the optimizer's state", "an optimizer without FSDP", "long records", "large experts"],
)
def test_the_mesh_is_the_simplest_that_fits(config, tokens, settings, mesh, tmp_path):
    plan = plan_for(config, tmp_path, tokens, 8, nproc=8, **settings)
    assert (plan["parallel"], plan["context_parallel"], plan["expert_parallel"]) == mesh
    assert plan["fits"] == ("optimizer" not in settings)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("memory", ["1GB", "6GB"], ids=["the weights do not fit", "only the weights fit"])
def test_short_records_are_not_shared_where_that_saves_next_to_nothing(memory, tmp_path):
    plan = plan_for(LLAMA_8B, tmp_path, 500, 32, nproc=8, nodes=4, adapter="none", memory=memory)
    assert (plan["fits"], plan["parallel"], plan["context_parallel"]) == (False, "fsdp", 1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_what_was_named_is_kept_and_the_advice_names_a_better_mesh(tmp_path):
    named = {"parallel": "ddp", "offload_activations": False, "tile_mlps": False}
    plan = plan_for(LLAMA_70B, tmp_path, 100_000, 8, nproc=8, **named)
    assert (plan["parallel"], plan["fits"]) == ("ddp", False)
    (option,) = plan["advice"]
    assert option["flags"] == "--parallel fsdp --tile-mlps --offload-activations"
    assert plan_for(LLAMA_70B, tmp_path, 100_000, 8, nproc=8, **named | option["settings"])["fits"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_lora_on_8b_fits_400_000_tokens_on_one_card(tmp_path):
    plan = plan_for(LLAMA_8B, tmp_path, 400_000, 1)
    assert plan["fits"]
    # Each layer's input, in bf16.
    assert plan["offloaded_activation_bytes"] == pytest.approx(32 * 400_000 * 4096 * 2, rel=0.02)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_every_weight_of_70b_fits_128_000_tokens_on_64_cards(tmp_path):
    plan = plan_for(LLAMA_70B, tmp_path, 128_000, 16, adapter="none", nproc=8, nodes=8)
    assert (plan["fits"], plan["offloaded_activation_bytes"]) == (True, 0)
    assert plan["checkpoint_bytes"] == 12 * 70_553_706_496


@pytest.mark.slow
@pytest.mark.exhaustive
def test_lora_on_235b_needs_no_more_on_512_cards_than_on_64(tmp_path):
    few, many = (plan_for(QWEN_235B, tmp_path, 4096, 8 * nodes, nproc=8, nodes=nodes) for nodes in (8, 64))
    assert few["fits"]
    assert many["memory_bytes"]["total"] <= few["memory_bytes"]["total"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_takes_the_mesh_of_its_dry_run_and_keeps_it_when_resumed(sft, tmp_path, monkeypatch):
    """The fake ranks are made beside real ones here, and must leave those sound."""
    model, free = save_tiny_model(tmp_path / "model", **SMALL | {"num_hidden_layers": 12}), 2 * 33 * 10**6
    data, out = write_jsonl(tmp_path / "data.jsonl", records_of(24, 4)), tmp_path / "run"
    job = {"model": model, "data": data, "adapter": "none", "batch_size": 2, "steps": 3, "lr": 1e-4}
    job |= {"device": "cpu", "precision": "fp32"}
    stretches = {"short": job | {"out": out, "stop_after": 1, "free": free}, "roomy": {"run": out, "free": 10**10}}
    run = run_on_ranks(2, "cpu", stretches, tmp_path)[0]["roomy"]
    first, second = (each["choices"]["mesh"] for each in (*run.info["earlier_stretches"], run.info))
    assert (first["value"], run.config["parallel"]) == ("2 ranks under FSDP", "auto")
    assert second == {"value": first["value"], "reason": "as before the run was resumed"}
    assert_same_training(run, sft(**job), saved_weights(sft(**job | {"lr": 0, "steps": 1})), abs=1e-6)
    monkeypatch.setattr(Cpu, "free_memory", lambda _: free)
    assert sft(**job, nproc=2, dry_run=True)["mesh"] == first


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_plan_is_within_a_fifth_of_the_simulators_peak(ranks, device, tmp_path):
    if not hasattr(torch.get_device_module(device.type), "set_memory_cap"):
        pytest.skip("only the simulator counts every byte")
    dense, experts = (
        save_tiny_model(tmp_path / "dense", **SMALL),
        save_tiny_model(tmp_path / "moe", "qwen3_moe", **EXPERTS),
    )
    long, short = (write_jsonl(tmp_path / f"{size}.jsonl", records_of(size, 2 * ranks)) for size in (512 * ranks, 20))
    common = {"model": dense, "data": long, "device": device.type, "precision": "fp32", "steps": 1, "batch_size": 1}
    common |= {"context_parallel": ranks}
    jobs = {
        "kept": {},
        "saved": {"recompute": True, "tile_mlps": True, "offload_activations": True},
        "full": {"adapter": "none", "recompute": True, "batch_size": 2, "micro_tokens": 1},
        "short": {"adapter": "none", "data": short, "context_parallel": 1, "parallel": "fsdp", "batch_size": ranks},
        "experts": {"model": experts, "expert_parallel": ranks, "quantize": "nf4", "recompute": True},
    }
    jobs = {name: common | job | {"out": tmp_path / name} for name, job in jobs.items()}
    gaps = {}
    measured = {name: job | {"measures_peak": True} for name, job in jobs.items()}
    runs, _ = run_on_ranks(ranks, device.type, measured, tmp_path)
    for name, job in jobs.items():
        planned = tunefork.sft(**job, nproc=ranks, dry_run=True)["memory_bytes"]["total"]
        gaps[name] = planned / column(runs[name], "peak_memory_bytes")[0] - 1
    print(gaps)
    assert gaps == pytest.approx(dict.fromkeys(gaps, 0), abs=0.2)
