import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import warm
from launch_entries import (
    announced,
    command,
    describe,
    fail,
    fail_in_a_collective,
    finish,
    idle,
    running,
    save_on_signal,
    survivors,
    wait_for,
)

from tunefork._config import LaunchSettings
from tunefork._core import terminal
from tunefork._core.errors import RefusedError, RunFailedError, RunStoppedError
from tunefork._devices import Cpu
from tunefork._distributed.launch import dispatch, is_first_rank, launch, rendezvous
from tunefork._distributed.launch.worker import first_host, from_error, from_exit, root_cause

TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
SRUN = {
    "SLURM_JOB_ID": 4711,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 11,
    "SLURM_STEP_NODELIST": "gpu[07-08,12]",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_NODEID": 2,
    "SLURM_PROCID": 10,
    "SLURM_LOCALID": 2,
}


@pytest.fixture
def given(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def run(function, request=None, device="cpu", time_limit=None, **settings):
    return launch(function, request or {}, LaunchSettings(**settings), device, time_limit)


def join(address, host, hosts, ranks=1):
    """The placement of this host's first rank."""
    settings = LaunchSettings(nodes=hosts, node_rank=host, rendezvous=address)
    with rendezvous.rendezvous(settings, ranks, "describe") as (first, _, _):
        return first


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("settings", [{}, {"nproc": 1}])
def test_one_process_needs_neither_a_child_nor_torch(settings):
    with running(command(describe, {}, **settings)) as process:
        result = json.loads(finish(process)[1])
    assert (result["pid"], result["has_torch"]) == (process.pid, False)


def test_ranks_share_the_threads_and_only_the_first_speaks(monkeypatch, capfd):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.get_num_threads", lambda: 7)
    handler = signal.getsignal(signal.SIGTERM)
    result = run(describe, {"a": [1]}, nproc=3)
    assert result["request"] == {"a": [1]}
    assert (result["RANK"], result["WORLD_SIZE"], result["OMP_NUM_THREADS"]) == ("0", "3", "2")
    assert capfd.readouterr() == ("", "hello from rank 0\n")
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_script_in_the_working_folder_shadows_no_module_of_the_ranks(monkeypatch, tmp_path):
    (tmp_path / "rich.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)
    assert run(describe, nproc=2)["RANK"] == "0"


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("refuse", RefusedError, r"^Rank one objects\.$"),
        ("bug", RunFailedError, "^Rank 1 failed with ValueError: a bug$"),
        ("exit", RunFailedError, "^Rank 1 exited with status 0 before"),
    ],
)
def test_a_failed_rank_ends_the_job_with_its_error(how, error, message, tmp_path, capfd):
    with pytest.raises(error, match=message) as raised:
        run(fail, {"folder": str(tmp_path), "how": how, "stubborn": how == "bug"}, nproc=2)
    assert time.time() - max(path.stat().st_mtime for path in tmp_path.iterdir()) < 10
    assert raised.value.exit_status == error.exit_status
    wait_for(lambda: not survivors(tmp_path), 5)
    shown = capfd.readouterr().err
    assert shown.count("Traceback") == 1 if how == "bug" else not shown


def test_a_killed_rank_is_blamed_rather_than_the_peer_that_lost_it(tmp_path, capfd):
    with pytest.raises(RunFailedError, match=r"^Rank 1 was killed by SIGKILL"):
        run(fail_in_a_collective, {"folder": str(tmp_path)}, nproc=2)
    assert not survivors(tmp_path)
    assert not capfd.readouterr().err


def test_a_lost_connection_is_the_cause_only_if_nothing_else_is():
    lost = from_error(RuntimeError("[pair.cc:547] Connection closed by peer [127.0.0.1]:1"), 0)
    stopped = from_error(RunStoppedError("Saved.", 15), 1)
    assert root_cause([lost, stopped, from_exit(-11, 2)]).message == "Rank 2 was killed by SIGSEGV."
    assert root_cause([lost, stopped]).error().exit_status == 143


def test_the_time_limit_ends_the_ranks(tmp_path):
    with pytest.raises(RunFailedError, match="within 1 s"):
        run(idle, {"folder": str(tmp_path)}, time_limit=1, nproc=2)
    assert not survivors(tmp_path)


@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGINT, 0.3), (signal.SIGTERM, 3)])
@pytest.mark.sampled(every=2)
def test_a_signal_reaches_each_rank_once_and_they_get_time_to_save(number, seconds, tmp_path):
    with running(command(save_on_signal, {"folder": tmp_path, "seconds": seconds}, nproc=2)) as process:
        wait_for(lambda: len(announced(tmp_path)) == 2)
        os.killpg(process.pid, number)  # As a terminal does.
        wait_for((tmp_path / "0.saving").exists)
        process.terminate()
        assert finish(process) == (128 + number, "", "RunStoppedError: Saved.\n")
    assert [json.loads(path.read_text()) for path in tmp_path.glob("*.saved")] == [[number]] * 2


def test_a_second_ctrl_c_ends_the_ranks_now(tmp_path):
    request = {"folder": tmp_path, "seconds": 100}
    with running(command(save_on_signal, request, python=warm.python(), nproc=2)) as process:
        wait_for(lambda: len(announced(tmp_path)) == 2)
        launcher = psutil.Process(announced(tmp_path)[0]).parent()  # The fork: the command passes no signal on.
        launcher.send_signal(signal.SIGINT)
        wait_for((tmp_path / "0.saving").exists)
        launcher.send_signal(signal.SIGINT)
        assert finish(process) == (130, "", "RunStoppedError: Stopped at once by SIGINT, without saving.\n")
    assert not survivors(tmp_path)
    assert not (tmp_path / "0.saved").exists()


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        ("cpu", {"devices": [0, 1]}, "this is the CPU"),
        ("sim:1", {"nproc": 2}, "--device sim, with --devices 1"),
        ("cpu", {"nodes": 2, "node_rank": 0, "rendezvous": "nowhere"}, "as in node0:29400"),
    ],
)
def test_settings_that_cannot_be_served_are_refused(device, settings, message):
    with pytest.raises(RefusedError, match=message):
        run(describe, device=device, **settings)


def test_a_device_without_collectives_is_refused(monkeypatch):
    monkeypatch.setattr(Cpu, "why_no_collectives", lambda _: "it has none")
    with pytest.raises(RefusedError, match="several ranks: it has none"):
        run(describe, nproc=2)


def test_under_torchrun_only_the_first_rank_prints():
    torchrun = [warm.python(), "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*torchrun, *command(describe, {}, nproc=2)[1:]], capture_output=True, text=True, timeout=120, check=True
    )
    assert json.loads(done.stdout)["WORLD_SIZE"] == "2"
    assert done.stderr.count("hello") == 1


def test_a_later_rank_is_heard_again_once_it_fails(given):
    given(TORCHRUN)
    with pytest.raises(KeyError):
        run(idle)
    assert not is_first_rank()
    assert not terminal.stderr.quiet


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN])
@pytest.mark.parametrize(
    "settings", [{"nproc": 8}, {"devices": [0, 1]}, {"nodes": 2, "node_rank": 0, "rendezvous": "localhost:1"}]
)
def test_flags_that_contradict_another_launcher_are_refused(variables, settings, given):
    given(variables)
    with pytest.raises(RefusedError, match="torchrun or srun has started"):
        run(describe, **settings)


def test_srun_tasks_become_ranks(given):
    given(SRUN)
    result = run(describe)
    place = [result[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")]
    assert place == ["10", "11", "2", "3", "gpu07"]
    assert not is_first_rank()
    given({"SLURM_JOB_ID": 4712})
    assert run(describe)["MASTER_PORT"] != result["MASTER_PORT"]


def test_a_task_that_sees_one_device_uses_it_and_too_few_are_refused(given, monkeypatch):
    given(SRUN)
    monkeypatch.setattr(dispatch, "_count_accelerators", lambda _: 1)
    assert run(describe)["LOCAL_RANK"] == "0"
    monkeypatch.setattr(dispatch, "_count_accelerators", lambda _: 2)
    with pytest.raises(RefusedError, match="3 ranks, and they see 2 devices"):
        run(describe)


def test_a_batch_script_is_one_process(given):
    given({"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0})
    assert run(describe)["WORLD_SIZE"] is None
    assert is_first_rank()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[009,011-013],m1", "n009"), ("r[1-2]n[03,05]-ib", "r1n03-ib")],
)
def test_the_first_host_is_read_from_a_slurm_node_list(nodes, first):
    assert first_host(nodes) == first


def test_every_host_ends_with_the_failed_ranks_error(tmp_path):
    request = {"folder": str(tmp_path), "how": "refuse"}
    job = {"nodes": 3, "rendezvous": f"127.0.0.1:{free_port()}"}
    with ExitStack() as stack:
        commands = [command(fail, request, python=warm.python(), node_rank=host, **job) for host in (1, 2)]
        others = [stack.enter_context(running(each)) for each in commands]
        with pytest.raises(RefusedError, match="Rank one objects"):
            run(fail, request, node_rank=0, **job)
        for status, _, err in map(finish, others):
            assert (status, err.splitlines()[-1]) == (2, "RefusedError: Rank one objects.")
    assert not survivors(tmp_path)


@pytest.mark.parametrize(("host", "message"), [(0, "^Host 1 did not reach"), (1, "^Host 0 did not answer")])
def test_a_host_that_never_arrives(host, message, given):
    given({"TUNEFORK_RENDEZVOUS_SECONDS": 0})
    with pytest.raises(RunFailedError, match=message):
        run(describe, nodes=2, node_rank=host, rendezvous=f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("nodes", "message"), [([2], "^Host 1 has another command or --nodes"), ([3, 3], "^Two hosts have --node-rank 1")]
)
def test_hosts_that_disagree_are_all_refused(nodes, message):
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor() as pool:
        hosts = [pool.submit(join, address, 0, 3)]
        hosts += [pool.submit(join, address, 1, count) for count in nodes]
        for host in hosts:
            with pytest.raises(RefusedError, match=message):
                host.result()


def test_hosts_may_have_different_numbers_of_ranks():
    address = f"127.0.0.1:{free_port()}"
    with ThreadPoolExecutor() as pool:
        hosts = [pool.submit(join, address, host, 3, ranks) for host, ranks in enumerate([2, 1, 4])]
        firsts = [host.result() for host in hosts]
    assert [(first.rank, first.local_size, first.size) for first in firsts] == [(0, 2, 7), (2, 1, 7), (3, 4, 7)]


def test_a_silent_host_is_lost(monkeypatch):
    monkeypatch.setattr(rendezvous, "_SILENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.create_connection(silent.getsockname()) as connection:
        others = rendezvous.OtherHosts(1, 2, {0: rendezvous.Connection(connection)})
        time.sleep(0.2)
        (failure,) = others.exchange([], has_ended=False)
    assert failure.message.startswith("Host 0 was lost: it has been silent")
