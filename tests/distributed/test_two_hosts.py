"""`tunefork sft` over two hosts that share the model and the data, and no working folder."""

import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from launch_entries import finish, running, wait_for
from namespaces import two_hosts, why_no_namespaces
from oracles import assert_same_training, saved_weights

from tunefork import Run


@pytest.fixture
def start(llama, records, tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)

    @contextmanager
    def launchers(steps):
        with two_hosts() as hosts, ExitStack() as stack:
            processes = []
            for number, host in enumerate(hosts):
                folder = tmp_path / f"host{number}"
                folder.mkdir()
                command = host.command(
                    *("env", f"--chdir={folder}", sys.executable, "-m", "tunefork", "sft", "--out=run"),
                    *(f"--model={llama}", f"--data={records}", "--device=cpu", "--precision=fp32", "--lr=1e-3"),
                    *(f"--steps={steps}", "--nodes=2", f"--node-rank={number}"),
                    f"--rendezvous={hosts[0].address}:29400",
                )
                processes.append(stack.enter_context(running(command)))
            yield processes

    return launchers


def test_two_hosts_equal_one(start, sft, tmp_path):
    with start(steps=4) as launchers:
        alone, untrained = sft(steps=4), sft(steps=1, lr=1e-30)
        (status, _, err), (other_status, _, other_err) = map(finish, launchers)
    assert (status, other_status) == (0, 0), err + other_err
    assert other_err[other_err.index("Joining") :].count("\n") == 1, other_err
    assert not any((tmp_path / "host1").iterdir())
    assert_same_training(Run(tmp_path / "host0" / "run"), alone, saved_weights(untrained))


def test_a_killed_host_ends_the_other_with_the_cause(start, tmp_path):
    metrics = tmp_path / "host0" / "run" / "metrics.jsonl"
    with start(steps=10_000) as launchers:
        wait_for(lambda: (metrics.exists() and metrics.stat().st_size) or launchers[0].poll() is not None, 180)
        ranks = [rank for launcher in launchers for rank in psutil.Process(launcher.pid).children()]
        killed = time.monotonic()
        launchers[1].kill()
        status, _, err = finish(launchers[0])
        assert time.monotonic() - killed < 15
    assert status == 1
    assert err.splitlines()[-1] == "error: Host 1 was lost: its connection closed. The job has ended."
    assert "Traceback" not in err
    assert len(ranks) == 2
    assert all(not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE for rank in ranks)
