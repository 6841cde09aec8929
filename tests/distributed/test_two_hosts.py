"""`tunefork sft` over two hosts that share the model and the data, and no working folder."""

import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from calling import save_calling_model
from launch_entries import finish, running, wait_for
from namespaces import two_hosts, why_no_namespaces
from oracles import assert_same_training, column, saved_weights

import tunefork
from tunefork import Run
from tunefork._config import flag


@pytest.fixture
def start(llama, records, tmp_path):
    if reason := why_no_namespaces():
        pytest.skip(reason)

    @contextmanager
    def launchers(steps, method="sft", *options):
        with two_hosts() as hosts, ExitStack() as stack:
            processes = []
            for number, host in enumerate(hosts):
                folder = tmp_path / f"host{number}"
                folder.mkdir()
                command = host.command(
                    *("env", f"--chdir={folder}", sys.executable, "-m", "tunefork", method, "--out=run"),
                    *(f"--model={llama}", f"--data={records}", "--device=cpu", "--precision=fp32", "--lr=1e-3"),
                    *(f"--steps={steps}", "--nodes=2", f"--node-rank={number}"),
                    f"--rendezvous={hosts[0].address}:29400",
                    *options,
                )
                processes.append(stack.enter_context(running(command)))
            yield processes

    return launchers


@pytest.mark.exhaustive
def test_two_hosts_equal_one(start, sft, tmp_path):
    with start(steps=4) as launchers:
        alone, untrained = sft(steps=4), sft(steps=1, lr=1e-30)
        (status, _, err), (other_status, _, other_err) = map(finish, launchers)
    assert (status, other_status) == (0, 0), err + other_err
    assert other_err[other_err.index("Joining") :].count("\n") == 1, other_err
    assert not any((tmp_path / "host1").iterdir())
    assert_same_training(Run(tmp_path / "host0" / "run"), alone, saved_weights(untrained))


NOTING = """
import pathlib

class Tally:
    def reset(self):
        self.total = 0

    def add(self, a: int, b: int) -> int:
        '''Add.

        Args:
            a: One.
            b: Other.
        '''
        self.total += a + b
        return self.total

def total(completions, environments):
    with pathlib.Path("scored").open("a") as file:
        print(len(completions), file=file)
    return [each.total for each in environments]
"""


def test_each_host_runs_the_tools_and_rewards_of_its_own_groups(start, records, tmp_path, monkeypatch):
    (code := tmp_path / "code.py").write_text(NOTING)
    settings = {"model": save_calling_model(tmp_path / "caller"), "tools": code, "reward": f"{code}:total"}
    settings |= {"batch_size": 3, "group_size": 4, "max_new_tokens": 300, "max_turns": 2, "rollout_lag": 1}
    monkeypatch.chdir(tmp_path)
    with start(2, "grpo", *(f"{flag(name)}={value}" for name, value in settings.items())) as launchers:
        alone = tunefork.grpo(data=records, device="cpu", precision="fp32", lr=1e-3, steps=2, **settings)
        (status, _, err), (other_status, _, other_err) = map(finish, launchers)
    assert (status, other_status) == (0, 0), err + other_err
    assert [(tmp_path / host / "scored").read_text().split() for host in ("host0", "host1")] == [["4"] * 2, ["8"] * 2]
    run = Run(tmp_path / "host0" / "run")
    assert column(run, "reward") == column(alone, "reward")
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-4)


@pytest.mark.exhaustive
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
