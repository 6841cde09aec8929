# ruff: noqa: E402
import gc
import os
import signal
import sys
from collections import defaultdict

# Tiny models gain nothing from threads, and threads that spin for a busy core lose a great deal.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Nearly all that the imports and the collection make stays, so collecting garbage meanwhile only takes time.
gc.disable()

# The workers wait for xdist's controller, which reads this file too. So what needs transformers is imported late.
import pytest
import warm
from hypothesis import settings

import tunefork

pytest_plugins = ["tunefork.testing", "pytester"]

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


# A worker takes a file at a time. These go first, longest first, so that no worker is left alone with one at the end.
LONG_FILES = [
    "project/test_docs.py",
    "distributed/test_two_hosts.py",
    "training/test_rollouts.py",
    "commands/test_dry_run.py",
    "job/test_seams.py",
    "distributed/test_launch.py",
    "models/test_images.py",
    "distributed/test_parallel.py",
    "training/test_every_objective.py",
    "models/test_families.py",
    "objectives/test_heads.py",
    "training/test_training.py",
    "commands/test_doctor.py",
    "training/test_own_objects.py",
    "commands/test_verdict.py",
    "objectives/test_distillation.py",
    "models/test_adapters.py",
    "commands/test_export.py",
    "generation/test_server.py",
    "job/test_outputs.py",
    "training/test_choosing.py",
    "generation/test_tools.py",
    "kernels/test_choice.py",
    "training/test_stopping.py",
    "devices/test_on_simulator.py",
    "distributed/test_mesh.py",
    "models/test_fast_paths.py",
    "project/test_benchmark.py",
    "project/test_packaging.py",
    "kernels/test_attention.py",
]
# Of a test's cases on an accelerator, `make test` runs one in so many.
ON_AN_ACCELERATOR = 4
# All their tests are `slow`. Other files mark their own.
SLOW_FILES = {
    "commands/test_dry_run.py",
    "data/test_every_template.py",
    "data/test_published.py",
    "devices/test_on_simulator.py",
    "devices/test_simulator.py",
    "distributed/test_launch.py",
    "distributed/test_reservations.py",
    "distributed/test_two_hosts.py",
    "generation/test_server.py",
    "generation/test_tools.py",
    "job/test_seams.py",
    "models/test_families.py",
    "models/test_hub.py",
    "objectives/test_distillation.py",
    "project/test_benchmark.py",
    "project/test_packaging.py",
    "training/test_choosing.py",
    "training/test_every_objective.py",
    "training/test_own_objects.py",
    "training/test_stopping.py",
}


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Only in the controller, which runs no test.
        warm.share_with_workers()
        gc.enable()
    else:
        from shortcuts import take_shortcuts

        take_shortcuts()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    files = {item: f"{item.path.parent.name}/{item.path.name}" for item in items}
    for item, file in files.items():
        if file in SLOW_FILES:
            item.add_marker(pytest.mark.slow)
    mark_exhaustive(items)
    items.sort(key=lambda item: LONG_FILES.index(files[item]) if files[item] in LONG_FILES else len(LONG_FILES))


def mark_exhaustive(items):
    """Marks the cases of a cross product that only `make test-full` runs.

    On an accelerator every cross product is sampled, since the CPU has run its cases. The two take different samples.
    """
    cases = defaultdict(list)
    for item in items:
        cases[item.path, item.originalname, bool(item.get_closest_marker("accelerator"))].append(item)
    for (*_, on_accelerator), group in cases.items():
        marker = group[0].get_closest_marker("sampled")
        every = max(marker.kwargs["every"] if marker else 1, ON_AN_ACCELERATOR if on_accelerator else 1)
        # A marked test with one case for each device runs only the CPU's.
        first = 1 if on_accelerator and (marker or len(group) > 1) else 0
        kept = set(group[first::every])
        for item in group:
            if item not in kept:
                item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # Now with what the test modules have imported.
    gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report all their objects as leaks.


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_locks(tmp_path_factory, pytestconfig):
    cache = tmp_path_factory.mktemp("cache")
    # A build of the native kernels is named by a digest of its sources, so all workers and passes can share it.
    (cache / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"), target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNEFORK_CACHE", str(cache))
        patch.setenv("TUNEFORK_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture
def cold_probes(monkeypatch):
    """Probes run in a new interpreter, as a user's do, and not in a fork of `warm`'s server."""
    monkeypatch.setattr("tunefork._checks.supervisor.sys", sys)


@pytest.fixture
def warm_ranks(monkeypatch):
    """`nproc=` forks its ranks from `warm`'s server. For tests of what ranks compute, not of how they start or stop."""
    monkeypatch.setattr("tunefork._distributed.launch.agent.sys", warm.WithWarmPython())


@pytest.fixture
def ran(monkeypatch):
    """The calls of each fast path: in the latest run's loop, or else since the test began or cleared them."""
    from spies import count_fast_paths

    from tunefork._training.loop import Loop

    calls, run = count_fast_paths(monkeypatch), Loop.run

    def run_afresh(*arguments):
        calls.clear()
        return run(*arguments)

    monkeypatch.setattr(Loop, "run", run_afresh)
    return calls


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama with tied embeddings."""
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    from tiny import uneven_records, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "records.jsonl", uneven_records(13))


@pytest.fixture
def sft(llama, records, tmp_path_factory):
    """Runs `tunefork.sft` into a new folder; on the CPU in fp32 unless told otherwise."""

    def run(**settings):
        defaults = {"model": llama, "data": records, "device": "cpu", "precision": "fp32", "lr": 1e-3}
        return tunefork.sft(**{**defaults, "out": tmp_path_factory.mktemp("run"), **settings})

    return run
