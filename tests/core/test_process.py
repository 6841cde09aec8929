"""The command's shortcuts through start-up and exit lose nothing, and a program that imports tunefork takes none."""

import gc
import json
import re
import subprocess
import sys

import pytest
from tiny import write_jsonl
from vision import SEEING, noise, save_seeing

import tunefork
from tunefork._core import process


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)


@pytest.mark.slow
def test_the_quick_exit_waits_for_threads_and_runs_every_handler():
    done = python(
        "-c",
        """
import atexit, sys, threading
sys.stdout.reconfigure(write_through=False)
atexit.register(print, "handler")
from tunefork._cli import run
class Held:
    def __del__(self):
        print("teardown")
held = Held()
sys.argv[1:] = ["no-such-command"]
status = run()
threading.Timer(0.1, print, ["thread"]).start()
sys.exit(status)
""",
    )
    assert (done.returncode, done.stdout) == (2, "thread\nhandler\n")


@pytest.mark.slow
def test_a_file_that_a_users_code_left_open_is_flushed(llama, tmp_path):
    reward, log = tmp_path / "reward.py", tmp_path / "log"
    reward.write_text(f"""
import gc
class Log:
    file = open({str(log)!r}, "w")
    def __del__(self):
        self.file.close()
log = Log()
log.itself = log
log.file.write("kept")
gc.freeze()  # As happens later, when torch has been imported.
def score(completions):
    return [0] * len(completions)
""")
    options = "--model", llama, "--data", "absent.jsonl", "--reward", f"{reward}:score", "--workers", "0"
    done = python("-m", "tunefork", "grpo", *options)
    assert (done.returncode, log.read_text()) == (2, "kept")


@pytest.mark.parametrize(
    ("is_command", "may_hold_weights", "freezes"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_only_the_command_freezes_objects_and_never_weights(monkeypatch, is_command, may_hold_weights, freezes):
    calls = []
    monkeypatch.setattr(gc, "freeze", lambda: calls.append(None))
    monkeypatch.setattr(process, "_is_command", is_command)
    if not may_hold_weights:
        monkeypatch.delitem(sys.modules, "peft")
    with process.importing():
        assert not gc.isenabled()
    assert (bool(calls), gc.isenabled()) == (freezes, True)


@pytest.mark.slow
@pytest.mark.sampled(every=len(SEEING))
@pytest.mark.parametrize("family", SEEING)
def test_preview_imports_no_torch_and_gives_the_same_tokens(family, tmp_path, monkeypatch):
    model = save_seeing(tmp_path / "model", family)
    noise(0).save(tmp_path / "a.png")
    plain = {"prompt": "What?", "completion": "Red"}
    data = write_jsonl(tmp_path / "data.jsonl", [plain, plain | {"image": "a.png"}])
    with_torch = tunefork.preview(model=model, data=data)
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    done = python("-X", "importtime", "-m", "tunefork", "preview", "--model", model, "--data", data, "--json")
    assert list(map(json.loads, done.stdout.splitlines())) == with_torch
    assert not re.search(r"\| +torch$|PyTorch", done.stderr, re.MULTILINE)
