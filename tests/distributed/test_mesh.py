"""Context and expert parallelism against one process."""

import pytest
import torch
from families import family_model
from oracles import assert_same_training, column, saved_weights
from ranks import run_on_ranks
from tiny import tiny_model, tiny_tokenizer, uneven_pairs, uneven_records, write_jsonl

import tunefork
from tunefork._config import TrainSettings
from tunefork._devices import Cpu, Precision
from tunefork._distributed.mesh import Mesh
from tunefork._generation.sampling.sampler import Sampler
from tunefork._job.building import refuse_unfit_mesh
from tunefork._models.policy import Policy

COMMON = {"batch_size": 4, "steps": 3, "lr": 1e-3, "micro_tokens": 50, "precision": "fp32"}
GRPO = {"method": "grpo", "max_new_tokens": 5, "group_size": 3, "beta": 0.1, "reward": "pattern:[a-m]"}
DPO, FULL, NF4 = {"method": "dpo"}, {"adapter": "none"}, {"quantize": "nf4"}
HARDWARE = {"context_parallel", "expert_parallel", "shard_size", "recompute", "plain", "stop_after"}


def on(context=1, experts=1):
    return {"context_parallel": context, "expert_parallel": experts}


# The ranks, the model's family and the job. Mistral has a sliding window, and fewer key heads than four ranks.
CASES = {
    "both-grpo-lora": (2, "idle experts", GRPO | on(2, 2)),
    "both-dpo-full": (4, "mixtral", DPO | FULL | on(4, 2) | {"recompute": True}),
    "context-sft": (2, "mistral", on(2)),
    "context-dpo": (4, "mistral", DPO | on(2) | {"shard_size": 2}),
    "context-grpo": (4, "mistral", GRPO | FULL | on(4)),
    "context-one-record-at-a-time": (4, "mistral", FULL | on(4) | {"micro_tokens": 1}),
    "context-gemma": (2, "gemma3_text", on(2) | {"adapter": "dora", "recompute": True}),
    "context-kto": (2, "mistral", on(2) | {"method": "kto"}),
    "context-reward": (2, "mistral", on(2) | {"method": "reward"}),
    "context-ppo": (2, "mistral", on(2) | {"method": "ppo", "max_new_tokens": 5, "reward": "pattern:[a-m]"}),
    "context-distill": (2, "mistral", on(2) | {"method": "distill", "teacher": "llama"}),
    "context-hybrid-teacher": (2, "mistral", on(2) | {"method": "distill", "teacher": "lfm2"}),
    "context-sft-experts": (2, "qwen3_moe", FULL | on(2) | {"router_loss": 0.1}),
    "context-latent-attention": (2, "deepseek_v3", on(2, 2)),
    "experts-sft": (4, "idle experts", on(experts=4)),
    "experts-sft-full": (2, "qwen3_moe", FULL | on(experts=2)),
    "experts-dpo-nf4": (4, "mixtral", DPO | NF4 | on(experts=2)),
    "experts-grpo": (2, "mixtral", GRPO | FULL | on(experts=2)),
    "experts-plain": (2, "qwen3_moe", NF4 | on(experts=2) | {"plain": True}),
    "experts-with-biases": (4, "gpt_oss", FULL | on(experts=2) | {"shard_size": 2}),
    "experts-of-a-multimodal-hybrid": (2, "qwen3_5_moe", DPO | on(experts=2)),
    "both-sft-nf4": (2, "qwen3_moe", NF4 | on(2, 2) | {"recompute": True}),
    "both-sft-full": (4, "qwen3_moe", FULL | on(2, 4) | {"router_loss": 0.1}),
    "both-grpo-mixtral": (4, "mixtral", GRPO | on(2, 2)),
    "both-dpo-lora": (2, "qwen3_moe", DPO | on(2, 2)),
}


def save(folder, family):
    if family == "idle experts":
        model = tiny_model("qwen3_moe", num_experts_per_tok=1)
        model.model.layers[0].mlp.gate.weight.data.zero_()  # Every token goes to one expert, and so to one rank.
    else:
        model = tiny_model(family) if family in ("mistral", "gemma3_text", "llama", "lfm2") else family_model(family)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def job_for(family, job, folder):
    is_pairs = job.get("method") in ("dpo", "kto", "reward")
    # The last reply is shorter than four ranks, and the last step has fewer records than ranks.
    records = uneven_pairs(9) if is_pairs else [*uneven_records(8), {"prompt": "Is it?", "completion": "Y"}]
    data = write_jsonl(folder / "data.jsonl", records)
    teacher = {"teacher": save(folder / "teacher", job["teacher"])} if "teacher" in job else {}
    return {**COMMON, "model": save(folder / "model", family), "data": data, "eval_data": data, **job, **teacher}


def assert_like_one_process(run, job, folder):
    own = {name: value for name, value in job.items() if name not in HARDWARE}
    train = getattr(tunefork, own.pop("method", "sft"))
    alone = train(**own, device="cpu", out=folder / "alone")
    start = train(**own | {"lr": 0, "steps": 1, "eval_data": None}, device="cpu", out=folder / "start")
    assert_same_training(run, alone, saved_weights(start), abs=1e-6)
    assert column(run, "loss", "eval") == pytest.approx(column(alone, "loss", "eval"), rel=1e-5, abs=1e-6)
    assert column(run, "trained_tokens") == column(alone, "trained_tokens")
    assert run.info["update_norm"] == pytest.approx(alone.info["update_norm"], rel=1e-2)
    for path in ("prefix_forest", "chunked_head", "fused_layers"):
        assert run.info["choices"][path]["value"] == ("plain" not in job), run.info["choices"][path]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(every=len(CASES))
def test_a_run_is_the_same_on_any_mesh(case, device, tmp_path):
    size, family, job = CASES[case]
    job = job_for(family, job, tmp_path)
    runs, _ = run_on_ranks(size, device.type, {case: job | {"device": device.type, "out": tmp_path / "run"}}, tmp_path)
    assert_like_one_process(runs[case], job, tmp_path)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_run_goes_on_on_another_mesh_and_on_one_process(device, tmp_path):
    job, out = job_for("qwen3_moe", FULL | {"steps": 4}, tmp_path), tmp_path / "run"
    stretches = {
        "both": job | on(2, 2) | {"device": device.type, "out": out, "stop_after": 1},
        "experts": {"run": out, **on(experts=4), "stop_after": 2},
        "replicas": {"run": out, **on(context=4), "shard_size": 2, "stop_after": 3},
    }
    run_on_ranks(4, device.type, stretches, tmp_path)
    run = tunefork.resume(out, device="cpu")
    assert len(run.info["earlier_stretches"]) == 3
    assert_like_one_process(run, job, tmp_path)


@pytest.mark.parametrize(
    ("family", "mesh", "cause"),
    [
        ("lfm2", {"context": 2}, "lfm2 model cannot take --context-parallel 2: it has conv layers"),
        ("llama", {"context": 3}, "3 does not divide its 4 attention heads"),
        ("llama", {"experts": 2}, "--expert-parallel 2: it is not a mixture of experts"),
        ("qwen3_moe", {"experts": 3}, "3 does not divide its 4 experts"),
    ],
)
def test_a_model_that_cannot_take_a_mesh_is_refused_by_name(family, mesh, cause):
    with pytest.raises(tunefork.RefusedError, match=cause):
        refuse_unfit_mesh(Policy(tiny_model(family), Cpu(), Precision("fp32")), Mesh(6, 6, **mesh), False)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (on(context=3), "--context-parallel 3 does not divide the 8 ranks"),
        (on(experts=4) | {"shard_size": 2}, "--expert-parallel 4 does not divide --shard-size 2"),
    ],
)
def test_groups_must_divide_the_ranks(given, cause):
    with pytest.raises(tunefork.RefusedError, match=cause):
        Mesh.of(TrainSettings(model="m", data="d", **given), 8)


def test_sampling_gathers_each_layer_once_or_is_refused(device, tmp_path, monkeypatch):
    if device.type == "cpu":
        pytest.skip("one process shards only with --offload, which needs an accelerator")
    job = job_for("llama", GRPO | {"steps": 1, "eval_data": None, "device": device.type, "offload": True}, tmp_path)
    del job["method"]
    seen, decode = [], Sampler._decode

    def watched(sampler, *arguments):
        decode(sampler, *arguments)
        seen.extend(type(weight) for layer in sampler._policy.layers for weight in layer.parameters())

    monkeypatch.setattr(Sampler, "_decode", watched)
    assert tunefork.grpo(**job, out=tmp_path / "run").info["choices"]["gathered_sampling"]["value"]
    assert set(seen) == {torch.nn.Parameter}
    monkeypatch.setattr("tunefork._checks.decoding.free_for_each_rank", lambda *_: 10_000)
    with pytest.raises(tunefork.RefusedError, match=r"for every token.*--sampler"):
        tunefork.grpo(**job, out=tmp_path / "refused")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_mesh_keeps_its_fast_paths_in_half_precision(precision, device, tmp_path):
    job = job_for("qwen3_moe", {"precision": precision, "device": device.type}, tmp_path)
    run = run_on_ranks(2, device.type, {"both": job | on(2, 2) | {"out": tmp_path / "run"}}, tmp_path)[0]["both"]
    alone = tunefork.sft(**job, out=tmp_path / "alone")
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), rel=1e-2)
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=0.1)
    assert run.info["choices"]["fused_layers"] == alone.info["choices"]["fused_layers"]
