"""Several ranks against one process: 13 uneven records, tied embeddings, and a last step of one record."""

from types import SimpleNamespace

import pytest
import torch
from families import save_family
from oracles import assert_same_training, column, flat, saved_weights, sequence, stopping_after
from ranks import run_on_ranks
from tiny import save_tiny_model, uneven_records, write_jsonl
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._config import TrainSettings
from tunefork._job.start import refuse_unlike_ranks
from tunefork._objectives.base import BatchItem
from tunefork._training.loop import Loop
from tunefork._training.micro_batching import _balance, size_of

# A budget this small gives the ranks different numbers of micro-batches.
COMMON = {"batch_size": 4, "epochs": 2, "lr": 1e-3, "micro_tokens": 40, "precision": "fp32"}
FSDP, FULL = {"parallel": "fsdp"}, {"adapter": "none"}
HARDWARE = {"parallel", "shard_size", "offload", "plain", "recompute", "reduce_precision", "precision", "stop_after"}


@pytest.fixture
def on_ranks(device, llama, records, tmp_path):
    """Gives each job's run, and what each rank reported."""

    def run(size, jobs):
        defaults = {"model": llama, "data": records, "device": device.type, **COMMON}
        jobs = {
            name: job if "run" in job else {**defaults, "out": tmp_path / name, **job} for name, job in jobs.items()
        }
        return run_on_ranks(size, device.type, jobs, tmp_path)

    return run


@pytest.fixture
def assert_like_one_process(sft):
    done = []

    def train_once(**settings):
        """Many jobs differ in their hardware alone."""
        run = next((run for given, run in done if given == settings), None) or sft(**settings)
        done.append((settings, run))
        return run

    def check(run, job):
        learning = {**COMMON, **{name: value for name, value in job.items() if name not in HARDWARE}}
        alone = train_once(**learning)
        assert tunefork.compare(run, alone)["reasons"] == []
        for split in ("train", "eval"):
            assert column(run, "step", split) == column(alone, "step", split)
            assert column(run, "trained_tokens", split) == column(alone, "trained_tokens", split)
        if "precision" not in job:
            assert_same_training(run, alone, saved_weights(train_once(**learning | {"lr": 0, "steps": 1})))
            assert column(run, "loss", "eval") == pytest.approx(column(alone, "loss", "eval"), rel=1e-5)

    return check


@pytest.fixture
def compared_on_two_ranks(on_ranks, assert_like_one_process, device):
    def run(jobs):
        runs, (first, second) = on_ranks(2, jobs)
        for name, run in runs.items():
            assert (run.info["device"]["type"], run.info["device"]["count"]) == (device.type, 2)
            assert run.info["choices"]["prefix_forest"]["value"] == (not name.endswith("plain")), name
            assert_like_one_process(run, jobs[name])
        assert list(first["read_layers"]) == list(second["read_layers"]) == list(jobs)
        if device.type == "cpu":
            assert first["table"] == second["table"] == [1.75, 1.75]
        return runs

    return run


@pytest.mark.slow
def test_two_ranks_equal_one_process(compared_on_two_ranks, device, tmp_path):
    five, eight = (write_jsonl(tmp_path / f"{count}.jsonl", uneven_records(count)) for count in (5, 8))
    jobs = {
        "ddp": {"eval_data": five},
        "ddp-full": {**FULL, "eval_data": eight},
        "fsdp": {**FSDP, "eval_data": five, "eval_every": 3},
        "fsdp-full": {**FSDP, **FULL, "eval_data": eight, "weight_decay": 0.1},
    }
    if device.type != "cpu":
        jobs["fsdp-offload"] = {**FSDP, **FULL, "offload": True}
    runs = compared_on_two_ranks(jobs)
    assert [column(runs[name], "records", "eval")[0] for name in ("ddp", "ddp-full")] == [5, 8]
    for name, weight in saved_weights(runs["fsdp"]).items():
        assert all(half.any() for half in weight.chunk(2)), name
    tied = AutoModelForCausalLM.from_pretrained(runs["fsdp-full"].model_path)
    assert tied.lm_head.weight is tied.model.embed_tokens.weight


# A model is named by its family.
VARIANTS = {
    "ddp-fp16": {"precision": "fp16"},
    "ddp-bf16": {"precision": "bf16", "reduce_precision": "bf16"},
    "fsdp-plain": {**FSDP, "plain": True, "recompute": True},
    "fsdp-fp16": {**FSDP, **FULL, "precision": "fp16"},
    "fsdp-experts": {**FSDP, **FULL, "model": "qwen3_moe"},
    "fsdp-qlora": {**FSDP, "model": "qwen3_5_moe", "quantize": "nf4"},
    "fsdp-bf16": {**FSDP, "precision": "bf16"},
    "fsdp-folded": {**FSDP, "model": "gemma2"},
    "fsdp-multimodal": {**FSDP, "model": "qwen3_5_moe", "recompute": True},
    "fsdp-multimodal-full": {**FSDP, **FULL, "model": "qwen3_5_moe"},
    "fsdp-from-a-run": {**FSDP, "model": "a run"},
    "fsdp-qdora": {**FSDP, "adapter": "dora", "quantize": "nf4"},
    "fsdp-qlora-plain": {**FSDP, "model": "qwen3_5_moe", "quantize": "nf4", "plain": True},
    "ddp-qlora": {"model": "qwen3_5_moe", "quantize": "nf4"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.sampled(every=5)
def test_so_they_do_in_other_precisions_and_families(name, compared_on_two_ranks, sft, tmp_path):
    job = dict(VARIANTS[name])
    if family := job.get("model"):
        save = save_family if family == "qwen3_5_moe" else save_tiny_model
        job["model"] = sft(rank=2) if family == "a run" else save(tmp_path / "model", family)
    compared_on_two_ranks({name: job})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_three_ranks_and_runs_that_move_between_kinds_of_parallelism(
    on_ranks, assert_like_one_process, sft, device, tmp_path
):
    with stopping_after(3):
        sft(**COMMON, **FULL, out=tmp_path / "begun-alone")
    jobs = {
        # At rank 2, one rank's shard of each A is empty.
        "fsdp": {**FSDP, "rank": 2},
        "fsdp-full": {**FSDP, **FULL},
        # Fewer records than ranks, in each epoch's last step.
        "ddp": {"batch_size": 11},
        "ended-alone": {**FSDP, **FULL, "stop_after": 5},
        "fsdp-to-ddp": {**FSDP, "rank": 2, "stop_after": 2},
    }
    resumed = {
        "begun-alone": {"run": tmp_path / "begun-alone", "device": device.type, **FSDP},
        "fsdp-to-ddp, resumed": {"run": tmp_path / "fsdp-to-ddp", "parallel": "ddp"},
    }
    runs, _ = on_ranks(3, jobs | resumed)
    tunefork.resume(runs["ended-alone"], device="cpu")
    assert [runs[name].info["device"]["count"] for name in ("ended-alone", "begun-alone")] == [1, 3]
    for name, job in {**jobs, "begun-alone": FULL}.items():
        assert_like_one_process(runs[name], job)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_hybrid_sharding_on_four_ranks(on_ranks, assert_like_one_process, tmp_path):
    jobs = {"lora": {**FSDP, "shard_size": 2}, "full": {**FSDP, **FULL, "shard_size": 2, "stop_after": 3}}
    runs, _ = on_ranks(4, {**jobs, "resumed": {"run": tmp_path / "full"}})
    for name, job in jobs.items():
        assert_like_one_process(runs[name], job)


def test_one_device_can_offload_and_the_cpu_cannot(sft, device):
    if device.type == "cpu":
        with pytest.raises(tunefork.RefusedError, match="on the CPU"):
            sft(parallel="fsdp", offload=True)
    else:
        run = sft(device=device.type, parallel="fsdp", offload=True)
        assert_same_training(run, sft(), saved_weights(sft(lr=0, steps=1)))
        assert flat(saved_weights(run)).isfinite().all()


def test_a_shard_size_that_does_not_divide_the_ranks_is_refused(sft):
    with pytest.raises(tunefork.RefusedError, match="needs several ranks"):
        sft(parallel="fsdp", shard_size=2)


def test_ranks_are_balanced_by_tokens_not_by_records():
    shares = _balance([BatchItem([sequence(range(length))]) for length in (10, 30, 10, 60, 10)], 2)
    assert [sum(map(size_of, share)) for share in shares] == [60, 60]


def test_an_offloaded_step_that_ran_out_of_memory_in_its_backward_pass_is_done_again(sft, device, monkeypatch):
    if device.type == "cpu":
        pytest.skip("the CPU cannot offload")
    learning = {**FULL, "weight_decay": 0.1}
    unbroken, start = sft(**learning), saved_weights(sft(**learning, lr=0, steps=1))
    step, errors = Loop._step, [torch.OutOfMemoryError()]

    def fail_once(*_):
        if errors:
            raise errors.pop()

    def failing_step(loop, number):
        with loop.runner.budget.policy.layers[0].register_full_backward_hook(fail_once):
            return step(loop, number)

    monkeypatch.setattr(Loop, "_step", failing_step)
    assert_same_training(sft(**learning, **FSDP, device=device.type, offload=True), unbroken, start)
    assert not errors


def test_a_rank_with_other_data_or_settings_is_named():
    job = SimpleNamespace(
        settings=TrainSettings(model="m", data="d"), data=SimpleNamespace(fingerprint="a"), eval_data=None
    )
    for name, value in {"the data": "b", "--seed": 1}.items():
        ranks = SimpleNamespace(all_gather_object=lambda own, change={name: value}: [own, own, own | change])
        with pytest.raises(tunefork.RefusedError, match=f"Rank 2 differs from rank 0 in {name}"):
            refuse_unlike_ranks(job, ranks)


def test_a_host_that_alone_would_shard_is_refused():
    def described(**settings):
        seen, data = [], SimpleNamespace(fingerprint="a")
        job = SimpleNamespace(settings=TrainSettings(model="m", data="d", **settings), data=data, eval_data=None)
        refuse_unlike_ranks(job, SimpleNamespace(all_gather_object=lambda own: seen.append(own) or seen))
        return seen[0]

    assert described() != described(offload=True) == described(parallel="fsdp")
