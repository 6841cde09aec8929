"""Under FSDP the ranks share the reading of a model, and frozen models are sharded too."""

import shutil

import pytest
import torch
from oracles import assert_same_training, column, flat, saved_weights
from ranks import run_on_ranks
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model, tiny_model, tiny_tokenizer, uneven_pairs, uneven_records, write_jsonl

import tunefork

pytestmark = pytest.mark.slow

COMMON = {"batch_size": 4, "steps": 2, "lr": 1e-3, "micro_tokens": 40, "precision": "fp32"}
HARDWARE = {"context_parallel", "expert_parallel", "shard_size"}


def save_deep_model(folder, family="llama"):
    tiny_model(family, num_hidden_layers=5).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def on_ranks(size, jobs, device, folder):
    placed = {"parallel": "fsdp", "device": device.type}
    return run_on_ranks(
        size, device.type, {name: job | placed | {"out": folder / name} for name, job in jobs.items()}, folder
    )


def alone(job, folder):
    own = {name: value for name, value in job.items() if name not in HARDWARE}
    return getattr(tunefork, own.pop("method", "sft"))(**own, device="cpu", out=folder)


def assert_like_one_process(run, job, folder):
    start = alone(job | {"lr": 0, "steps": 1}, folder / "start")
    assert_same_training(run, alone(job, folder / "alone"), saved_weights(start), abs=1e-6)


@pytest.mark.exhaustive
def test_only_ranks_that_have_the_first_ranks_files_read_them(device, records, tmp_path):
    model = save_deep_model(tmp_path / "model")
    copy, bare, other = (shutil.copytree(model, tmp_path / name) for name in ("copy", "bare", "other"))
    (bare / "model.safetensors").unlink()
    doubled = {name: 2 * each for name, each in load_file(model / "model.safetensors").items()}
    save_file(doubled, other / "model.safetensors", {"format": "pt"})
    job = {**COMMON, "data": records, "quantize": "nf4", "adapter": "dora"}
    jobs = {
        "shared": job | {"model": model},
        "unlike": job | {"model": [model, other, copy]},
        "unseen": job | {"model": [model, bare, bare]},
        "first weights": job | {"model": model, "lr": 0, "steps": 1},
    }
    runs, reports = on_ranks(3, jobs, device, tmp_path)
    read = {name: [each["read_layers"].get(name) for each in reports] for name in jobs}
    assert read["shared"] == [[0, 3], [1, 4], [2]]
    assert read["unlike"] == [[0, 2, 4], None, [1, 3]]
    assert read["unseen"] == [[0, 1, 2, 3, 4], None, None]
    for name in ("unlike", "unseen"):
        assert torch.equal(flat(saved_weights(runs[name])), flat(saved_weights(runs["shared"])))
    assert_like_one_process(runs["shared"], jobs["shared"], tmp_path)
    first = saved_weights(tunefork.Run(tmp_path / "start"))
    torch.testing.assert_close(saved_weights(runs["first weights"]), first, rtol=1e-6, atol=0)


DISTILL, GRPO = {"method": "distill"}, {"method": "grpo", "max_new_tokens": 5, "group_size": 2}
# The ranks, the student's family, the frozen model's, and the job.
FROZEN = {
    "teacher": (2, "llama", "qwen3_moe", DISTILL | {"teacher_quantize": "nf4"}),
    # LFM2 cannot be flat, so the ranks call it different numbers of times.
    "hybrid-teacher": (3, "llama", "lfm2", DISTILL | {"adapter": "none", "micro_tokens": 200}),
    "teacher-with-an-adapter": (2, "llama", "a run", DISTILL | {"plain": True}),
    "teacher-on-the-mesh": (2, "qwen3_moe", "qwen3_moe", DISTILL | {"context_parallel": 2, "expert_parallel": 2}),
    "teacher-in-replicas": (4, "qwen3_moe", "llama", DISTILL | {"shard_size": 2, "expert_parallel": 2}),
    # Two completions leave one of three ranks nothing to score.
    "reward-model": (3, "llama", "llama", GRPO | {"batch_size": 1}),
    "reward-model-on-the-mesh": (2, "qwen3_moe", "qwen3_moe", GRPO | {"context_parallel": 2, "expert_parallel": 2}),
}


@pytest.mark.parametrize("case", FROZEN)
@pytest.mark.exhaustive
def test_a_sharded_frozen_model_gives_the_run_of_one_process(case, device, sft, tmp_path):
    size, family, frozen_family, job = FROZEN[case]
    data = write_jsonl(tmp_path / "data.jsonl", uneven_records(5))
    job = {**COMMON, "model": save_tiny_model(tmp_path / "model", family), "data": data, **job}
    if frozen_family == "a run":
        frozen = sft(adapter="dora", lr=0.02, train_tokens=["<|im_end|>"]).path
    else:
        frozen = save_deep_model(tmp_path / "frozen", frozen_family) if frozen_family != "lfm2" else None
        frozen = frozen or save_tiny_model(tmp_path / "frozen", frozen_family)
    if job["method"] == "grpo":
        pairs = write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(4))
        judge = alone({**COMMON, "method": "reward", "model": frozen, "data": pairs, "lr": 0.02}, tmp_path / "judge")
        job["reward"] = str(judge.path)
    else:
        job["teacher"] = frozen
    runs, reports = on_ranks(size, {case: job}, device, tmp_path)
    shares = [each["frozen_shares"][case] for each in reports]
    assert shares == pytest.approx([1 / job.get("shard_size", size)] * size, abs=0.05)
    assert_like_one_process(runs[case], job, tmp_path)
    if job["method"] == "grpo":
        expected = column(tunefork.Run(tmp_path / "alone"), "reward")
        assert column(runs[case], "reward") == pytest.approx(expected, rel=1e-4, abs=1e-6)
