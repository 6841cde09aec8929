"""A job whose rank dies starts again by itself, as the same run."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import warm
from launch_entries import finish, running
from oracles import assert_same_training, column, flat, saved_weights, stopping_after

import tunefork
from tunefork._config import LaunchSettings, TrainSettings
from tunefork._core.errors import RankOutOfMemoryError, RefusedError, RunFailedError, RunStoppedError
from tunefork._distributed.launch.rendezvous import rendezvous
from tunefork._distributed.launch.worker import from_error, from_exit
from tunefork._job.launching import train_rank
from tunefork._job.recovery import Recovery

LEARNING = {"steps": 5, "batch_size": 4}
KILLED = from_exit(-9, 1)


@pytest.fixture
def deadly(tmp_path):
    """The plain loss, which kills one rank at that rank's given call, so many times in all."""

    def loss(rank, call, times=1):
        (tmp_path / "deaths").write_text("")
        (tmp_path / "deadly.py").write_text(
            "import os, pathlib\n"
            f"calls, deaths = [], pathlib.Path({str(tmp_path / 'deaths')!r})\n"
            "def loss(logprobs):\n"
            "    calls.append(1)\n"
            f"    if (os.environ['RANK'], len(calls)) == ('{rank}', {call}) and len(deaths.read_text()) < {times}:\n"
            "        deaths.write_text(deaths.read_text() + 'x')\n"
            "        os.kill(os.getpid(), 9)\n"
            "    return -logprobs\n"
        )
        return f"{tmp_path}/deadly.py:loss"

    return loss


def restarts_of(run):
    return [stretch["until_step"] for stretch in run.info.get("earlier_stretches", [])]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.slow
@pytest.mark.usefixtures("warm_ranks")
def test_a_killed_ranks_job_finishes_by_itself_in_its_default_folder(sft, deadly, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = sft(**LEARNING, loss=deadly(rank=1, call=4), nproc=2, save_every=2, out=None)
    assert "Rank 1 was killed by SIGKILL" in capsys.readouterr().err
    assert list((tmp_path / "runs").iterdir()) == [run.path]
    assert (run.info["status"], restarts_of(run), column(run, "step")) == ("finished", [2], [1, 2, 3, 4, 5])
    assert_same_training(run, sft(**LEARNING), saved_weights(sft(steps=1, lr=0)))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize(("parallel", "save_every", "restarts"), [("ddp", None, [0]), ("fsdp", 2, [2])])
def test_it_has_the_unbroken_runs_weights_and_overwrites_only_the_old_run(sft, deadly, parallel, save_every, restarts):
    job = {**LEARNING, "nproc": 2, "parallel": parallel, "save_every": save_every}
    unbroken, old = sft(**job, loss=deadly(rank=0, call=4, times=0)), sft(steps=1, rank=2)
    run = sft(**job, loss=deadly(rank=0, call=4), out=old.path, overwrite=True)
    assert restarts_of(run) == restarts
    assert torch.equal(flat(saved_weights(run)), flat(saved_weights(unbroken)))
    assert not (run.path / "replaced").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("warm_ranks")
def test_a_death_that_repeats_ends_the_job_and_spares_the_old_run(sft, deadly, tmp_path):
    old = sft(steps=1)
    with pytest.raises(RunFailedError, match=r"same place before.* Go on with: tunefork resume"):
        sft(**LEARNING, loss=deadly(rank=1, call=2, times=9), nproc=2, out=old.path, overwrite=True)
    assert (tmp_path / "deaths").read_text() == "xx"
    assert (old.path / "replaced/model").is_dir()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("warm_ranks")
def test_a_run_that_trains_on_is_restarted_too(sft, deadly, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    run = sft(batch_size=4, loss=deadly(rank=1, call=2))
    monkeypatch.delenv("RANK")
    tunefork.resume(run, epochs=2, nproc=2)
    assert (restarts_of(run), column(run, "step"), run.info["model_step"]) == ([4, 4], list(range(1, 9)), 8)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 1])
def test_two_hosts_that_share_no_folder_restart_together(sft, llama, records, deadly, tmp_path, rank):
    words = [f"--model={llama}", f"--data={records}", f"--loss={deadly(rank, call=4)}", "--device=cpu", "--lr=1e-3"]
    words += ["--precision=fp32", "--steps=5", "--batch-size=4", "--save-every=2", "--out=run"]
    words += ["--nodes=2", f"--rendezvous={free_address()}"]
    with ExitStack() as stack:
        hosts = []
        for host in "01":
            (tmp_path / host).mkdir()
            command = ["env", f"--chdir={tmp_path / host}", warm.python(), "-m", "tunefork", "sft", *words]
            hosts.append(stack.enter_context(running([*command, f"--node-rank={host}"])))
        ends = [finish(host) for host in hosts]
    assert [status for status, _, _ in ends] == [0, 0], ends
    run = tunefork.Run(tmp_path / "0/run")
    assert (restarts_of(run), list((tmp_path / "1").iterdir())) == ([2], [])
    assert_same_training(run, sft(**LEARNING), saved_weights(sft(steps=1, lr=0)))


@pytest.mark.parametrize("leaver", [None, 0, 2])
def test_three_hosts_restart_all_or_none(leaver):
    address = free_address()

    def host(number):
        with rendezvous(LaunchSettings(nodes=3, node_rank=number, rendezvous=address), 1, "job") as (_, _, others):
            others.exchange([KILLED], has_ended=True)
            return [
                others.agree_on_restart(lambda n=n: {"try": n}, lambda: number == leaver)
                for n in (1, 2)[: 2 if leaver is None else 1]
            ]

    with ThreadPoolExecutor(3) as pool:
        decisions = list(pool.map(host, range(3)))
    if leaver is None:
        assert decisions == [[{"try": 1}, {"try": 2}]] * 3
    else:
        assert decisions == [[None]] * 3


def test_only_a_death_a_lost_peer_or_a_lack_of_memory_is_worth_another_try():
    for failure in (KILLED, from_exit(-11, 0), from_error(RuntimeError("Connection closed by peer"), 0)):
        assert failure.retry_with == {}
    assert from_error(RankOutOfMemoryError("", {"micro_tokens": 9, "recompute": False}), 0).retry_with == {
        "micro_tokens": 9
    }
    errors = RefusedError(), RunFailedError(), RunStoppedError(""), ValueError(), KeyboardInterrupt()
    assert {from_exit(-15, 0).retry_with, *(from_error(error, 0).retry_with for error in errors)} == {None}


def test_restarts_are_bounded_and_keep_what_saved_memory():
    recovery = Recovery(TrainSettings(model="m", data="d"), is_resumed=False)
    for less in ({"micro_tokens": 8}, {"recompute": True}):
        recovery(from_error(RankOutOfMemoryError("Full.", less), 0), {})
    assert recovery(KILLED, {})["settings"] == {"micro_tokens": 8, "recompute": True}
    with pytest.raises(RunFailedError, match="--max-restarts 3 allows no further restart"):
        recovery(KILLED, {})


def test_the_run_that_is_to_be_overwritten_is_not_taken_for_the_jobs_own(sft):
    with stopping_after(1) as stop:
        sft(steps=2)
    folder = str(stop.value).rpartition(" ")[2]
    recovery = Recovery(TrainSettings(model="m", data="d", out=folder, overwrite=True), is_resumed=False)
    assert recovery(KILLED, {"out": folder}) == {"settings": {"out": folder}, "record": None, "has_model": False}


def test_a_job_that_was_killed_after_saving_its_model_is_only_marked_as_finished(sft):
    run = sft(steps=1)
    (run.path / "run.json").write_text(json.dumps(run.info | {"status": "running"}))
    restart = Recovery(TrainSettings(model="m", data="d", out=run.path), False)(KILLED, {"has_begun": True})
    request = {"method": "sft", "settings": {"out": run.path}, "resumption": None}
    assert train_rank(request, json.loads(json.dumps(restart))) == run.path
    assert (run.info["status"], restarts_of(run)) == ("finished", [])


@pytest.mark.parametrize(("given", "harm"), [({"overwrite": True}, "replace"), ({"out": None}, "begin a second")])
def test_a_restart_by_torchrun_may_not_replace_or_repeat_the_run(sft, monkeypatch, given, harm):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with pytest.raises(RefusedError, match=f"torchrun has restarted the job, which would {harm}"):
        sft(**given)
