"""CheckpointStore, stopping and going on."""

import json
import resource
import shutil
import signal

import pytest
import torch
from oracles import assert_same_training, column, flat, saved_weights, stopping_after
from safetensors.torch import load_file
from spies import CHECKPOINTING
from tiny import save_tiny_model, uneven_records, write_jsonl

import tunefork
from tunefork import RefusedError, RunFailedError
from tunefork._cli import main
from tunefork._devices import Cpu
from tunefork._job import resuming
from tunefork._models.policy import Policy
from tunefork._objectives.sft import SftSettings
from tunefork._runs.folder import holding
from tunefork._training.loop import Loop

LEARNING = {"batch_size": 4, "epochs": 3}


@pytest.fixture
def stopped(sft, tmp_path):
    def run(step, **settings):
        with stopping_after(step):
            sft(**{**LEARNING, **settings}, out=tmp_path / "run")
        return tunefork.Run(tmp_path / "run")

    return run


def checkpoints(run):
    return sorted(path.name for path in (run.path / "checkpoints").iterdir())


def assert_identical(run, other):
    assert torch.equal(flat(saved_weights(run)), flat(saved_weights(other)))
    for key in ("step", "split", "loss", "tokens"):
        assert [line[key] for line in run.metrics] == [line[key] for line in other.metrics]
    assert run.info["update_norm"] == other.info["update_norm"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"adapter": "none"}, {"precision": "fp16"}], ids=str)
def test_stops_in_and_between_epochs_change_no_bit(sft, stopped, records, settings, monkeypatch):
    monkeypatch.setattr("tunefork._distributed.parallel.Parallel.file_size", 50_000)
    settings = {**settings, "eval_data": records, "eval_every": 2}
    run = stopped(3, **settings)
    with stopping_after(8):
        tunefork.resume(run)
    assert run.info["status"] == "stopped"
    assert_identical(tunefork.resume(run), sft(**LEARNING, **settings))
    assert [stretch["until_step"] for stretch in run.info["earlier_stretches"]] == [3, 8]


def test_a_resumed_run_goes_on_with_its_schedule(stopped):
    run = tunefork.resume(stopped(4, steps=10, schedule="linear"))
    assert column(run, "lr")[4] == pytest.approx(6e-4)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_stops_and_says_how_to_go_on(sft, tmp_path, number, capsys):
    before = signal.getsignal(number)
    with stopping_after(2, number) as stop:
        sft(**LEARNING, out=tmp_path)
    assert f"tunefork resume {tmp_path}" in str(stop.value)
    assert (stop.value.exit_status, signal.getsignal(number)) == (128 + number, before)
    assert checkpoints(tunefork.Run(tmp_path)) == ["step-2"]
    assert main(["resume", str(tmp_path)]) == main(["resume", str(tmp_path)]) == 0
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_goes_on_on_another_device(sft, stopped, device):
    run = tunefork.resume(stopped(5, adapter="none", device=str(device)), device="cpu", micro_tokens=30)
    assert_same_training(run, sft(**LEARNING, adapter="none"), saved_weights(sft(adapter="none", lr=0, steps=1)))


def test_the_recorded_budget_outlives_a_change_of_free_memory(stopped, monkeypatch):
    run = stopped(2)
    budget = run.info["choices"]["micro_tokens"]["value"]
    monkeypatch.setattr(Cpu, "saturating_tokens", 3)
    assert tunefork.resume(run).info["choices"]["micro_tokens"]["value"] == budget
    assert run.config["micro_tokens"] is None


def test_a_checkpoint_is_safetensors_and_json_with_tied_weights_once(stopped):
    folder = stopped(1, adapter="none").path / "checkpoints" / "step-1"
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", ".safetensors"]
    names = load_file(folder / "tensors-1.safetensors")
    assert [name for name in sorted(names) if "embed" in name or "lm_head" in name] == [
        f"{kind}.model.embed_tokens.weight" for kind in ("exp_avg", "exp_avg_sq", "weight")
    ]


def test_the_last_few_and_the_best_are_kept(sft, records, monkeypatch):
    losses = iter([9, 5, 1, 4, 3, 2, 6, 7])
    monkeypatch.setattr("tunefork._training.loop.evaluate", lambda *_: {"loss": next(losses), "samples": []})
    assert checkpoints(sft(steps=7, save_every=1, eval_data=records, eval_every=1)) == ["step-2", "step-6", "step-7"]


def test_time_calls_for_a_checkpoint_too(sft):
    assert checkpoints(sft(steps=4, save_minutes=1e-9, keep_last=1)) == ["step-3"]
    assert not (sft(steps=4).path / "checkpoints").exists()


def flip_a_bit(folder):
    data = bytearray((folder / "tensors-1.safetensors").read_bytes())
    data[-5] ^= 1
    (folder / "tensors-1.safetensors").write_bytes(data)


def edit_the_state(folder):
    (folder / "state.json").write_text((folder / "state.json").read_text().replace('"updates": 5', '"updates": 1'))


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, edit_the_state, lambda folder: (folder / "state.json").unlink()])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(sft, stopped, damage, capsys):
    run = stopped(5, save_every=3)
    damage(run.path / "checkpoints" / "step-5")
    with (run.path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "spl')
    assert_identical(tunefork.resume(run), sft(**LEARNING))
    errors = capsys.readouterr().err
    assert "step-5 is damaged" in errors
    assert "Going on after step 3" in errors


@pytest.mark.slow
def test_changed_inputs_are_refused_and_moved_ones_are_not(sft, stopped, tmp_path):
    model, data = save_tiny_model(tmp_path / "model"), write_jsonl(tmp_path / "data.jsonl", uneven_records(13))
    run = stopped(2, model=model, data=data)
    before = run.metrics, run.info
    moved = {"model": shutil.copytree(model, tmp_path / "moved"), "data": shutil.copy(data, tmp_path / "moved.jsonl")}
    write_jsonl(data, uneven_records(13)[::-1])
    with pytest.raises(RefusedError, match="The data in"):
        tunefork.resume(run)
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-9] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    with pytest.raises(RefusedError, match="The base model"):
        tunefork.resume(run, data=moved["data"])
    assert (run.metrics, run.info) == before
    assert_identical(tunefork.resume(run, **moved), sft(**LEARNING))


def test_what_cannot_be_resumed_is_refused(sft, stopped, tmp_path):
    run = stopped(1)
    with holding(run.path):
        for attempt in (lambda: tunefork.resume(run), lambda: sft(out=run.path, overwrite=True)):
            with pytest.raises(RefusedError, match="A live run holds"):
                attempt()
    with pytest.raises(RefusedError, match="--lr cannot change"):
        tunefork.resume(run, lr=1)
    with pytest.raises(RefusedError, match="holds no run"):
        tunefork.resume(tmp_path)
    (run.path / "run.json").write_text(json.dumps({**run.info, "format": 99}))
    with pytest.raises(RefusedError, match="later tunefork"):
        tunefork.resume(run)


def test_overwriting_a_run_removes_its_checkpoints(sft, stopped):
    assert not (sft(out=stopped(1).path, overwrite=True).path / "checkpoints").exists()


@pytest.mark.slow
def test_a_disk_that_takes_no_more_loses_no_checkpoint(sft, stopped):
    run = stopped(2, save_every=1, keep_last=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RunFailedError, match="Cannot write the checkpoint of step 3"):
            tunefork.resume(run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(run) == ["step-2"]
    assert_identical(tunefork.resume(run), sft(**LEARNING))


@pytest.mark.slow
def test_running_out_of_memory_lowers_the_budget_then_recomputes_then_gives_up(sft, monkeypatch, capsys, ran):
    run_loop, forward, most = Loop.run, Policy.forward, {False: 10, True: 30}

    def limited_run(loop, steps_done):
        def limited(policy, sequences):
            logprobs = forward(policy, sequences)
            if policy.computed_tokens(sequences) > most[policy.patches.savings.recompute]:
                logprobs.sum().backward()  # What the failed try leaves behind must not count.
                raise torch.OutOfMemoryError
            return logprobs

        with monkeypatch.context() as patch:
            patch.setattr(Policy, "forward", limited)
            return run_loop(loop, steps_done)

    unlimited, start = sft(), saved_weights(sft(lr=0, steps=1))
    monkeypatch.setattr(Loop, "run", limited_run)
    run = sft()
    assert_same_training(run, unlimited, start)
    errors = capsys.readouterr().err
    assert errors.index("again with --micro-tokens") < errors.index("again with --recompute")
    assert run.info["choices"]["recompute"] == {"value": True, "reason": "memory ran out without it"}
    assert CHECKPOINTING in ran
    with pytest.raises(RunFailedError, match="on a single record"):
        sft(recompute=False)


@pytest.mark.parametrize(
    ("given", "has_ranks", "kept"),
    [
        ({"nproc": "8"}, True, (4, 2, True)),
        ({"nproc": 8}, False, (4, 2, True)),
        ({"nproc": 2}, False, (None, None, True)),
        ({"nproc": 8, "nodes": 2, "node_rank": 0, "rendezvous": "first:1"}, False, (None, None, True)),
        ({"context_parallel": 4}, False, (4, 4, True)),
    ],
    ids=str,
)
def test_the_groups_are_kept_until_the_ranks_change(tmp_path, monkeypatch, given, has_ranks, kept):
    stored = SftSettings(model="m", data="d", nproc=8, shard_size=4, context_parallel=2, offload=True)
    monkeypatch.setattr(resuming, "stored_settings", lambda *_: stored.model_dump(mode="json"))
    settings = resuming._read_resumed_settings(SftSettings, tunefork.Run(tmp_path), given, has_ranks)
    assert (settings.shard_size, settings.context_parallel, settings.offload) == kept


@pytest.mark.parametrize(("nodes", "kept"), [(2, 4), (3, None)])
def test_hosts_that_each_start_a_rank_for_every_device_keep_their_groups(tmp_path, monkeypatch, nodes, kept):
    hosts = {"node_rank": 0, "rendezvous": "first:1"}
    stored = SftSettings(model="m", data="d", nodes=2, context_parallel=4, **hosts)
    monkeypatch.setattr(resuming, "stored_settings", lambda *_: stored.model_dump(mode="json"))
    settings = resuming._read_resumed_settings(SftSettings, tunefork.Run(tmp_path), {"nodes": nodes, **hosts}, False)
    assert settings.context_parallel == kept
