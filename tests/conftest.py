# ruff: noqa: E402
import gc
import os
import signal
import sys

# Tiny models gain nothing from threads, and threads that spin for a busy core lose a great deal.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Until the tests are collected, nearly all that is made is modules, which stay.
gc.disable()

import pytest
from hypothesis import settings
from shortcuts import take_shortcuts
from spies import count_fast_paths
from tiny import save_tiny_model, uneven_records, write_jsonl

import tunefork
from tunefork._commands.doctor import supervisor
from tunefork._training.loop import Loop

pytest_plugins = ["tunefork.testing", "pytester"]

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    take_shortcuts()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_locks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEFORK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TUNEFORK_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture
def cold_probes(monkeypatch):
    """Probes run in a new interpreter, as a user's do, and not in a fork of `warm`'s server."""
    monkeypatch.setattr(supervisor, "sys", sys)


@pytest.fixture
def ran(monkeypatch):
    """The calls of each fast path: in the latest run's loop, or else since the test began or cleared them."""
    calls, run = count_fast_paths(monkeypatch), Loop.run

    def run_afresh(*arguments):
        calls.clear()
        return run(*arguments)

    monkeypatch.setattr(Loop, "run", run_afresh)
    return calls


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama with tied embeddings."""
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "records.jsonl", uneven_records(13))


@pytest.fixture
def sft(llama, records, tmp_path_factory):
    """Runs `tunefork.sft` into a new folder; on the CPU in fp32 unless told otherwise."""

    def run(**settings):
        defaults = {"model": llama, "data": records, "device": "cpu", "precision": "fp32", "lr": 1e-3}
        return tunefork.sft(**{**defaults, "out": tmp_path_factory.mktemp("run"), **settings})

    return run
