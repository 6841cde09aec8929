"""Checkpoints that several ranks write."""

from collections import Counter

import pytest
import torch
from oracles import assert_same_training, saved_weights
from ranks import run_on_ranks
from tiny import save_tiny_model

import tunefork
from tunefork._training.checkpoints import verified

pytestmark = pytest.mark.slow

LEARNING = {"adapter": "none", "batch_size": 4, "steps": 4, "lr": 1e-3, "precision": "fp32"}


@pytest.fixture
def job(llama, records, device, tmp_path):
    places = {"model": llama, "data": records, "out": tmp_path / "run"}
    return LEARNING | places | {"device": device.type, "save_every": 1, "keep_last": 9}


def on_ranks(size, device, jobs, folder):
    """Gives each rank's errors."""
    return run_on_ranks(size, device.type, jobs, folder, script="saving_job.py")[1]


def assert_like_one_process(run, sft, model):
    start = saved_weights(sft(**LEARNING | {"lr": 0, "steps": 1}, model=model))
    assert_same_training(run, sft(**LEARNING, model=model), start)


def shares(folder):
    sizes = Counter()
    for path in folder.glob("shard-*"):
        sizes[path.name.split("-")[1]] += path.stat().st_size
    return [size / sizes.total() for size in sizes.values()]


def test_a_missing_shard_gives_way_to_the_checkpoint_before_on_one_process(job, device, sft, tmp_path, capsys):
    assert on_ranks(2, device, {"first": job | {"stop_after": 2}}, tmp_path) == [{}, {}]
    assert shares(job["out"] / "checkpoints/step-1") == pytest.approx([0.5, 0.5], abs=0.02)
    next(job["out"].glob("checkpoints/step-2/shard-00002-*")).unlink()
    with pytest.raises(tunefork.RefusedError, match="step-2 is damaged"):
        tunefork.export(job["out"], checkpoint=2, out=tmp_path / "export")
    run = tunefork.resume(job["out"], device="cpu")
    assert "Going on after step 1" in capsys.readouterr().err
    assert_like_one_process(run, sft, job["model"])


@pytest.mark.exhaustive
def test_four_ranks_write_equal_shares_on_any_mesh_and_read_those_of_another(job, device, sft, tmp_path):
    from torch.distributed.checkpoint import HuggingFaceStorageReader, load

    out, model = job["out"], save_tiny_model(tmp_path / "experts", "qwen3_moe")
    stretches = {
        "ddp": job | {"model": model, "parallel": "ddp", "stop_after": 1},
        "replicas": {"run": out, "parallel": "fsdp", "shard_size": 2, "expert_parallel": 2, "stop_after": 2},
        "experts": {"run": out, "shard_size": 4, "expert_parallel": 2},
    }
    assert on_ranks(4, device, stretches, tmp_path) == [{}] * 4
    assert_like_one_process(tunefork.Run(out), sft, model)
    for step in range(1, 5):
        checkpoint = verified(out / f"checkpoints/step-{step}")
        assert shares(checkpoint.folder) == pytest.approx([0.25] * 4, abs=0.04)
        ours = {name: checkpoint.read(name) for name in checkpoint.state["tensors"]}
        theirs = {name: torch.full_like(each, torch.nan) for name, each in ours.items()}
        with pytest.warns(UserWarning, match="single process"):
            load(theirs, storage_reader=HuggingFaceStorageReader(str(checkpoint.folder)), no_dist=True)
        assert all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.exhaustive
def test_a_failed_write_ends_every_rank_and_hosts_need_no_shared_folder(job, device, sft, tmp_path):
    out = job["out"]
    stretches = {
        "first": job | {"model": save_tiny_model(tmp_path / "wide", vocab_size=4096), "stop_after": 1},
        "full disk": {"run": out, "faults": {"full disk": 1}},
        "gathering on a full disk": {"run": out, "parallel": "fsdp", "faults": {"full disk": 0, "no folder": 1}},
        "gathering": {"run": out, "parallel": "fsdp", "faults": {"no folder": 1}, "stop_after": 2},
        "last": {"run": out},
    }
    errors, others = on_ranks(2, device, stretches, tmp_path)
    assert errors == others
    assert list(errors) == ["full disk", "gathering on a full disk"]
    for message, rank in zip(errors.values(), (1, 0), strict=True):
        assert message.startswith("Cannot write the checkpoint of step 2")
        assert f"(rank {rank})" in message
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == [f"step-{step}" for step in (1, 2, 3, 4)]
    assert [len(shares(out / f"checkpoints/step-{step}")) for step in (1, 2, 3)] == [2, 0, 2]
    assert_like_one_process(tunefork.Run(out), sft, tmp_path / "wide")
