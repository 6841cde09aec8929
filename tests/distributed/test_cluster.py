"""What schedulers' variables mean, how ranks wait for each other, and the cluster guide's jobs. All on loopback."""

import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import warm
import yaml
from launch_entries import broadcast, command, describe, describe_the_ranks, finish, running
from tiny import uneven_pairs, write_jsonl

import tunefork
from tunefork._config import LaunchSettings, TrainSettings
from tunefork._devices import Cpu
from tunefork._distributed import ranks
from tunefork._distributed.interfaces import own_address_towards
from tunefork._distributed.launch import agent, is_first_rank, launch
from tunefork._distributed.mesh import Mesh
from tunefork._distributed.ranks import Ranks, join_ranks, patience_under
from tunefork._job import trainer
from tunefork._job.launching import read_training_job
from tunefork._job.occupancy import refuse_idle_ranks
from tunefork._objectives.methods import METHODS
from tunefork._training import loop
from tunefork._training.workload import Workload

GUIDE = (Path(__file__).parents[2] / "docs/guides/cluster.md").read_text()
LOOPBACK = next(name for name, own in psutil.net_if_addrs().items() if any(a.address == "127.0.0.1" for a in own))
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 23456}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "RANK": 1, "WORLD_SIZE": 2, **MEETING}
SRUN = {
    **{"SLURM_JOB_ID": 7, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.1,127.0.0.1"},
    **{"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_NODEID": 1, "SLURM_PROCID": 1, "SLURM_LOCALID": 0},
}
PTY = SRUN | {"SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_NODEID": 0, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 1}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def role(monkeypatch):
    """What a process becomes under these variables: a launcher's hosts and ranks, or its own rank and their number."""

    def as_launcher(_, settings, __, count, *___):
        return {"hosts": settings.nodes, "host": settings.node_rank, "at": settings.rendezvous, "ranks": count}

    def under(variables, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(agent, "run_agent", as_launcher)
            for name, value in variables.items():
                patch.setenv(name, str(value))
            found = launch(describe, {}, LaunchSettings(**settings), "cpu")
            assert is_first_rank(LaunchSettings(**settings)) == (not found.get("host") and found.get("RANK") != "1")
        return found if "hosts" in found else (found["RANK"], found["WORLD_SIZE"])

    return under


def test_a_kubeflow_pod_launches_its_ranks_or_is_one(role):
    launcher = {"hosts": 2, "host": 1, "at": "127.0.0.1:23456", "ranks": 4}
    assert role(POD, nproc=4) == role(POD | {"WORLD_SIZE": 8, "PET_NNODES": 2}) == launcher
    assert role(POD, nproc=4, nodes=2, node_rank=1, rendezvous="127.0.0.1:9") == launcher | {"at": "127.0.0.1:9"}
    assert role(POD) == role(POD | {"PET_NNODES": 2}) == ("1", "2")
    with pytest.raises(tunefork.RefusedError, match="torchrun or srun has started 2 ranks"):
        role(POD | {"LOCAL_RANK": 0}, nproc=4)


def test_so_does_a_hosts_only_task_under_srun(role):
    assert role(SRUN | MEETING, nproc=4) == {"hosts": 2, "host": 1, "at": "127.0.0.1:23456", "ranks": 4}
    assert role(SRUN) == ("1", "2")


def test_a_command_in_the_shell_of_srun_is_alone_and_the_tasks_of_another_srun_are_ranks(role):
    with subprocess.Popen(["bash"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        os.write(shell.stdin.fileno(), b"echo\n")
        shell.stdout.readline()
        assert role(PTY | {"SLURM_TASK_PID": shell.pid}) == role(PTY) == (None, None)
        assert role(PTY | {"SLURM_TASK_PID": shell.pid}, nproc=3)["ranks"] == 3
    with subprocess.Popen(["bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        assert role(PTY | {"SLURM_TASK_PID": task.pid}) == ("0", "2")


def test_the_own_address_is_that_on_the_way_to_host_0(monkeypatch):
    assert own_address_towards("127.0.0.1") == "127.0.0.1"
    found = socket.getaddrinfo("127.0.1.1", 1, type=socket.SOCK_DGRAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert own_address_towards("its-own-name") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected"),
    [(describe_the_ranks, [["0", "0", LOOPBACK], ["1", "0", LOOPBACK]]), (broadcast, ["of rank 0"] * 2)],
)
def test_ranks_of_another_launcher_pin_gloo_and_only_the_first_sends_a_broadcast(function, expected, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    words, variables = [warm.python(), *command(function, {})[1:]], POD | {"MASTER_PORT": free_port(), "LOCAL_RANK": 0}
    with running(words, **variables | {"RANK": 0}) as first, running(words, **variables) as second:
        (_, out, err), _ = finish(first), finish(second)
    assert json.loads(out or "null") == expected, err


def test_the_ranks_meet_on_the_host_after_each_line_of_metrics(llama, records, tmp_path, monkeypatch):
    """A rollout serves both steps, so no checkpoint's exchange comes between them."""
    events = []
    monkeypatch.setattr(Ranks, "barrier", lambda _: events.append("wait"))
    for owner, name in ((loop, "evaluate"), (loop.Loop, "_forward_backward")):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, work=work: (events.append("device"), work(*given))[1])
    job = {"steps": 2, "updates_per_rollout": 2, "group_size": 2, "max_new_tokens": 2, "reward": "pattern:[a-m]"}
    tunefork.grpo(
        model=llama,
        data=records,
        eval_data=records,
        device="cpu",
        out=tmp_path,
        callbacks=lambda _: events.append("callback"),
        **job,
    )
    assert events[:12] == ["device", "callback", "wait"] * 4


def test_the_host_group_outwaits_the_tools(monkeypatch):
    with_tools = TrainSettings(model="m", data="d", tools="tools.py", tool_timeout=86400)
    assert patience_under(TrainSettings(model="m", data="d")) == timedelta(hours=2)
    assert patience_under(with_tools) > 64 * with_tools.max_turns * timedelta(days=1)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    new_group, timeouts = ranks.dist.new_group, []
    monkeypatch.setattr(
        ranks.dist, "new_group", lambda **given: (timeouts.append(given["timeout"]), new_group(**given))[1]
    )
    with join_ranks(Cpu(), True, patience_under(with_tools)):
        assert timeouts == [patience_under(with_tools)]


GRPO = {"reward": "pattern:[a-m]", "max_new_tokens": 2}


@pytest.mark.parametrize(
    ("method", "size", "given", "refusal"),
    [
        ("sft", 12, {}, "A step has 8 records, which leaves 4 of the 12 ranks idle. Give --batch-size 12 or more"),
        ("sft", 8, {}, None),
        ("sft", 16, {"context_parallel": 2}, None),
        ("sft", 64, {"batch_size": 64}, "That takes --batch-size 64, and the data has only 13 records"),
        ("dpo", 4, {"batch_size": 3}, "has 3 pairs.*--batch-size 4 "),
        ("grpo", 64, GRPO | {"group_size": 8}, None),
        ("grpo", 64, GRPO | {"group_size": 6}, "has 48 completions.*--batch-size 11 "),
    ],
)
def test_a_step_must_occupy_the_ranks(method, size, given, refusal, llama, records, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(8)) if method == "dpo" else records
    settings = METHODS[method].settings(model=str(llama), data=data, **given)
    workload = Workload(read_training_job(method, settings)[0].data, settings, METHODS[method].takes_under(settings))
    with pytest.raises(tunefork.RefusedError, match=refusal) if refusal else nullcontext():
        refuse_idle_ranks(workload, Mesh.of(settings, size), is_resumed=False)


def test_a_resumed_run_is_only_warned_of_idle_ranks(sft, monkeypatch, capsys):
    run = sft(batch_size=7)
    monkeypatch.setattr(trainer, "world_size", lambda: 8)
    assert tunefork.resume(run, epochs=2).info["model_step"] == 4
    assert "leaves 1 of the 8 ranks idle" in capsys.readouterr().err


def slurm_job(folder, port):
    """The script, and an `srun` that starts the step's two tasks here."""
    variables = " ".join(f"{name}='{value}'" for name, value in (SRUN | {"MASTER_PORT": port}).items())
    (folder / "srun").write_text(
        f'#!/bin/sh\nexport {variables}\n"$@" &\nSLURM_NODEID=0 SLURM_PROCID=0 "$@" && wait $!\n'
    )
    (folder / "srun").chmod(0o700)
    return [(re.search(r"```bash\n(.*?)```", GUIDE, re.S)[1], {})]


def kubernetes_job(_, port):
    service, job = yaml.safe_load_all(re.findall(r"```yaml\n(.*?)```", GUIDE, re.S)[1])
    pod, name = job["spec"]["template"]["spec"], job["metadata"]["name"]
    assert (service["metadata"]["name"], service["spec"]["selector"]) == (pod["subdomain"], {"job-name": name})
    script, found = re.subn(rf"{name}-0\.{pod['subdomain']}:\d+", f"127.0.0.1:{port}", pod["containers"][0]["args"][0])
    assert found == 1
    variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
    variables["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    return [(script, variables | {"JOB_COMPLETION_INDEX": index}) for index in range(job["spec"]["completions"])]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("job", [slurm_job, kubernetes_job])
def test_the_guides_job_begins_a_run_and_then_resumes_it(job, llama, records, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Both the launchers and their ranks are forks, since eight new interpreters would take a minute.
    entry = f"import sys; sys.executable = {warm.python()!r}; from tunefork._cli import main; sys.exit(main())"
    Path("tunefork").write_text(f'#!/bin/sh\nexec {warm.python()} -c "{entry}" "$@"\n')
    Path("tunefork").chmod(0o700)
    # It fails once, which saves a checkpoint and is not restarted.
    Path("once.py").write_text(
        "import os\ndef fail(line):\n    if not os.path.exists('failed'):\n"
        "        os.mkdir('failed')\n        raise ValueError\n"
    )
    settings = {"model": str(llama), "data": str(records), "device": "cpu", "steps": 2, "callbacks": "once.py:fail"}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    run, path = tunefork.Run("runs/cluster"), f"{tmp_path}:{os.environ['PATH']}"
    for status, state in ((1, "failed"), (0, "finished")):
        with ExitStack() as stack:
            hosts = [
                stack.enter_context(
                    running(["bash", "-c", script.replace("--nproc 8", "--nproc 2")], PATH=path, **variables)
                )
                for script, variables in job(tmp_path, free_port())
            ]
            ends = [finish(host) for host in hosts]
        assert {end[0] for end in ends} == {status}, ends
        assert (run.info["status"], run.info["device"]["count"]) == (state, 4)
    assert [stretch["until_step"] for stretch in run.info["earlier_stretches"]] == [1]
