"""A run saves whatever has happened to its terminal, its pipes, its rewards or its folder."""

import asyncio
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import warm
from oracles import column, stopping_after
from tiny import save_tiny_model

import tunefork
from tunefork._core import files
from tunefork._runs.writer import RunWriter

CPU = {"device": "cpu", "precision": "fp32"}
ROLLOUTS = {"steps": 3, "batch_size": 2, "group_size": 2, "max_new_tokens": 4, **CPU}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoints/step-*"))


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(llama, records, tmp_path):
    """Starts a command that trains into tmp_path/run. Its reward, if any, has `body` as its third call.

    That call first writes the id of the process that trains, which is its worker's parent, into tmp_path/reached.
    """
    processes = []

    def begin(*words, body=None, **streams):
        method = ["sft"]
        if body:
            (tmp_path / "judge.py").write_text(
                "import os, sys, time\ncalls = []\ndef slow(completions):\n    calls.append(1)\n"
                f"    if len(calls) == 3:\n        open({str(tmp_path / 'reached')!r}, 'w').write(str(os.getppid()))\n"
                f"        {body}\n    return [len(each) for each in completions]\n"
            )
            method = ["grpo", f"--reward={tmp_path}/judge.py:slow", "--group-size=2", "--max-new-tokens=3"]
        common = [f"--model={llama}", f"--data={records}", f"--out={tmp_path / 'run'}", "--device=cpu"]
        processes.append(subprocess.Popen([warm.python(), "-m", "tunefork", *method, *common, *words], **streams))
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


@pytest.mark.parametrize(("sink", "ranks"), [("closed pipe", 1), ("/dev/full", 2)])
@pytest.mark.sampled(every=2)
def test_the_model_is_written_whatever_has_happened_to_the_streams(start, tmp_path, sink, ranks):
    stream = closed_pipe() if sink == "closed pipe" else os.open(sink, os.O_WRONLY)
    process = start(
        "--steps=4", f"--nproc={ranks}", body="print('x' * 99999, flush=True)", stdout=stream, stderr=stream
    )
    os.close(stream)
    assert (process.wait(120), tunefork.Run(tmp_path / "run").info["status"]) == (0, "finished")


@pytest.mark.parametrize("reader", ["gone", "stuck"])
def test_ctrl_c_saves_though_the_reader_of_its_output_is_gone_or_stuck(start, tmp_path, reader):
    body = "time.sleep(99)" if reader == "gone" else "print('x' * 999999, flush=True)"
    process = start("--steps=9", body=body, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    until(lambda: (tmp_path / "reached").exists() and (tmp_path / "reached").read_text())
    time.sleep(0.2)
    if reader == "gone":
        process.stdout.close()
    os.kill(int((tmp_path / "reached").read_text()), signal.SIGINT)
    assert (process.wait(60), checkpoints(tmp_path / "run")) == (130, ["step-2"])
    process.stdout.close()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_a_schedulers_signal_saves_unless_it_was_ignored(sft, tmp_path, number):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with stopping_after(1, number) as stop:
            sft(steps=3, out=tmp_path)
        assert (stop.value.exit_status, checkpoints(tmp_path)) == (128 + number, ["step-1"])
        signal.signal(number, signal.SIG_IGN)
        with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"), stopping_after(2, number):
            tunefork.resume(tmp_path)
    finally:
        signal.signal(number, before)


def test_a_reward_can_terminate_its_child_process(llama, records, tmp_path):
    def reward(completions):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
        child.start()
        child.terminate()
        child.join()
        return [child.exitcode] * len(completions)

    run = tunefork.grpo(model=llama, data=records, reward=reward, out=tmp_path, **ROLLOUTS)
    assert column(run, "reward") == [-signal.SIGTERM] * 3


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGUSR1)])
@pytest.mark.sampled(every=2)
def test_a_hung_reward_is_named_and_the_last_whole_step_saved(start, tmp_path, ranks, number):
    body = r"exec('while True:\n try: time.sleep(999)\n except: pass')"
    process = start("--steps=9", f"--nproc={ranks}", body=body, stderr=subprocess.PIPE, text=True)
    until(lambda: (tmp_path / "reached").exists() and (tmp_path / "reached").read_text())
    caller = int((tmp_path / "reached").read_text())
    os.kill(caller if ranks == 1 else psutil.Process(caller).ppid(), number)
    _, said = process.communicate(timeout=60)
    assert (process.returncode, checkpoints(tmp_path / "run")) == (128 + number, ["step-2"]), said
    assert "Stopped after step 2. The reward slow had not answered." in said


def test_async_rewards_share_one_loop(llama, records, tmp_path):
    gate = asyncio.Semaphore(1)

    async def judge(text):
        async with gate:
            await asyncio.sleep(0)
            return len(text)

    async def reward(completions):
        return await asyncio.gather(*map(judge, completions))

    assert len(column(tunefork.grpo(model=llama, data=records, reward=reward, out=tmp_path, **ROLLOUTS), "reward")) == 3


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit])
def test_any_failure_of_a_reward_saves_first(llama, records, tmp_path, error):
    calls = []

    async def reward(completions):
        calls.append(1)
        if len(calls) > 1:
            raise error
        return list(map(len, completions))

    with pytest.raises(tunefork.RunFailedError, match=f"The reward .* failed.*{error.__name__}"):
        tunefork.grpo(model=llama, data=records, reward=reward, out=tmp_path, **ROLLOUTS)
    assert checkpoints(tmp_path) == ["step-1"]


@pytest.mark.parametrize("together", [True, False])
def test_a_moved_project_finds_its_base(llama, records, sft, tmp_path, together):
    old, new = tmp_path / "old", tmp_path / "elsewhere" / "new"
    inputs = {"model": shutil.copytree(llama, old / "base"), "data": shutil.copy(records, old), "steps": 2}
    done = sft(**inputs, out=old / "runs" / "done", save_every=1)
    with stopping_after(1):
        sft(**inputs, out=old / "runs" / "stopped")
    reply, losses = tunefork.chat(done, "Why?", max_new_tokens=4, **CPU), column(done, "loss")
    shutil.move(old, new)
    done, base = new / "runs" / "done", {}
    if not together:
        base = {"base": shutil.move(new / "base", tmp_path / "models")}
        with pytest.raises(tunefork.RefusedError, match="--base"):
            tunefork.chat(done, "Why?")
    assert tunefork.chat(done, "Why?", max_new_tokens=4, **base, **CPU) == reply
    assert tunefork.eval(done, data=records, **base, **CPU)["base"]["loss"] > 0
    for step in (1, 2):
        assert tunefork.export(done, out=tmp_path / str(step), checkpoint=step, device="cpu", **base)["step"] == step
    assert column(tunefork.resume(new / "runs" / "stopped", **base), "loss") == losses


def test_another_model_in_the_place_of_a_moved_base_is_refused(llama, sft, tmp_path):
    run = sft(model=shutil.copytree(llama, tmp_path / "a" / "base"), out=tmp_path / "a" / "run", steps=1)
    save_tiny_model(tmp_path / "b" / "base", rms_norm_eps=0.1)
    moved = shutil.move(run.path, tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    for use in (lambda: tunefork.chat(moved, "Why?"), lambda: sft(model=moved)):
        with pytest.raises(tunefork.RefusedError, match="is not the base model"):
            use()


def test_resume_completes_a_run_that_had_written_its_model(sft, monkeypatch):
    run = sft(steps=2)
    (run.path / "run.json").write_text(json.dumps(run.info | {"status": "running"}))
    monkeypatch.delattr(RunWriter, "running")
    assert (tunefork.resume(run).info["status"], run.model_path.is_dir()) == ("finished", True)


@pytest.mark.parametrize("was_moved_aside", [False, True])
def test_the_next_export_clears_what_a_killed_one_left(sft, tmp_path, monkeypatch, was_moved_aside):
    run, out = sft(steps=1), tmp_path / "out"
    tunefork.export(run, out=out, device="cpu")
    shutil.copytree(out, tmp_path / ".out.partial-0123abcd")
    (tmp_path / ".out.lock").touch()
    if was_moved_aside:  # As where two folders cannot be exchanged in one step.
        out.rename(tmp_path / ".out.replaced-0123abcd")
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    tunefork.export(run, out=out, device="cpu", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.exhaustive
def test_a_run_needs_no_home_folder(llama, records, tmp_path):
    script = "import pwd, sys; pwd.getpwuid = {}.__getitem__; from tunefork._cli import main; sys.exit(main())"
    unset = ("HOME", "USER", "LOGNAME", "LNAME", "USERNAME", "TUNEFORK_CACHE", "XDG_CACHE_HOME", "HF_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in unset} | {"TMPDIR": str(tmp_path)}
    words = ["sft", f"--model={llama}", f"--data={records}", "--steps=1", "--out=run", "--device=cpu"]
    done = subprocess.run([sys.executable, "-c", script, *words], env=environment, cwd=tmp_path, capture_output=True)
    assert (done.returncode, (tmp_path / "~").exists()) == (0, False), done.stderr


@pytest.mark.exhaustive
def test_runs_and_exports_that_are_stopped_at_random_end_as_the_unbroken_one():
    script = Path(__file__).parents[1] / "stress_stops.py"
    done = subprocess.run([sys.executable, script, "3"], capture_output=True, text=True)
    assert (done.returncode, "bit for bit" in done.stdout) == (0, True), done.stderr
