"""Training on each variant of the simulated accelerator, beside the CPU. A variant needs a process of its own."""

import json
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

import pytest
import warm
from oracles import assert_same_training, saved_weights
from tiny import write_jsonl

import tunefork


@pytest.fixture
def simulate(llama, records, tmp_path):
    """Trains once for each dict of settings; gives each run with the simulator's counts, and stderr."""

    def run(variant, *jobs):
        common = {"model": llama, "data": records, "lr": 1e-3, "epochs": 2}
        jobs = [{**common, "out": tmp_path / str(number), **job} for number, job in enumerate(jobs)]
        flags = [[f"--{name}={value}" for name, value in job.items()] for job in jobs]
        environment = {**os.environ, "TORCH_SIM": "sim", **variant}
        if "TORCH_SIM_FAULTS" in variant:  # What is remembered of the sound device's probes must not serve.
            environment["TUNEFORK_CACHE"] = str(tmp_path / "cache")
        command = [warm.python(), Path(__file__).parents[1] / "simulated_job.py", json.dumps(flags)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        counts = map(json.loads, done.stdout.splitlines())
        return [(tunefork.Run(job["out"]), count) for job, count in zip(jobs, counts, strict=True)], done.stderr

    return run


@pytest.fixture(scope="module")
def on_cpu(llama, records, tmp_path_factory):
    """For an adapter, the CPU's run and its first weights."""

    @cache
    def train(adapter):
        common = {"model": llama, "data": records, "device": "cpu", "precision": "fp32", "adapter": adapter}
        run = tunefork.sft(**common, lr=1e-3, epochs=2, out=tmp_path_factory.mktemp("run"))
        return run, saved_weights(tunefork.sft(**common, lr=0, steps=1, out=tmp_path_factory.mktemp("start")))

    return train


@pytest.mark.parametrize(
    ("name", "lacks"),
    [
        ("sim", ""),
        ("npu", ""),
        ("sim", "bf16"),
        ("sim", "float64"),
        ("sim", "free_memory"),
        ("npu", "accelerator_memory,events"),
    ],
)
@pytest.mark.sampled(every=6)
def test_training_with_tied_embeddings_equals_the_cpus(simulate, on_cpu, name, lacks):
    precisions = ["fp32", "fp16", "bf16", "auto"]
    jobs = [{"adapter": "none", "precision": precision} for precision in precisions]
    runs, errors = simulate({"TORCH_SIM": name, "TORCH_SIM_LACKS": lacks}, *jobs, {"precision": "fp32"})
    if lacks == "bf16":
        assert runs.pop(2)[1] == {"status": 2}
        assert "cannot train in bf16" in errors
    (exact, _), *rounded, (lora, _) = runs

    assert_same_training(exact, *on_cpu("none"))
    assert_same_training(lora, *on_cpu("lora"))
    for run, _ in [(exact, None), *rounded]:
        assert tunefork.compare(run, on_cpu("none")[0])["reasons"] == []
    assert rounded[-1][0].info["precision"] == ("fp16" if lacks == "bf16" else "bf16")

    for run, counted in runs:
        assert (run.info["device"]["type"], run.info["device"]["vendor"] == "Ascend") == (name, name == "npu")
        assert counted["operators"] > 1000
        assert counted["float64"] == 0  # Even fp16 trains on a device that has no float64.
        assert all(run.info["choices"][path]["value"] for path in ("chunked_head", "fused_layers", "prefix_forest"))


def test_fp16_is_refused_where_no_scaler_works_and_auto_avoids_it(simulate):
    variant = {"TORCH_SIM_FAULTS": "saturate", "TORCH_SIM_LACKS": "bf16"}
    ((_, refused), (automatic, _)), errors = simulate(variant, {"precision": "fp16"}, {})
    assert refused == {"status": 2}
    assert "loss scaling cannot work" in errors
    assert automatic.info["precision"] == "fp32"


def test_a_failed_probe_selects_the_reference_implementation_or_stops_the_run(simulate, on_cpu):
    variant = {"TORCH_SIM_FAULTS": "causal_backward_nan,large_matmul"}
    ((fallen_back, _), (_, stopped)), _ = simulate(variant, {"precision": "fp32"}, {"precision": "bf16"})
    assert_same_training(fallen_back, *on_cpu("lora"))
    assert stopped == {"status": 1}


@pytest.fixture
def command_under_cap(llama, tmp_path):
    """Runs the command with room for the weights, and for fewer tokens than it is told to take."""
    records = [{"prompt": f"{row}?", "completion": " red or blue" * 30} for row in range(16)]
    learning = {
        "model": llama,
        "data": write_jsonl(tmp_path / "long.jsonl", records),
        "lr": 1e-3,
        "batch_size": 16,
        "steps": 3,
    }
    environment = {**os.environ, "TORCH_SIM": "sim", "TORCH_SIM_MEMORY": "5000000", "TUNEFORK_CACHE": str(tmp_path)}

    def run(*words, **variables):
        return subprocess.run(
            [warm.python(), "-m", "tunefork", *words], env=environment | variables, capture_output=True, text=True
        )

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in learning.items()]
    return (
        run,
        ["sft", *flags, f"--out={tmp_path / 'run'}", "--precision=fp32", "--micro-tokens=9999", "--no-recompute"],
        learning,
    )


def test_a_run_that_meets_the_memory_cap_is_the_same_run(command_under_cap, sft, tmp_path):
    run, words, learning = command_under_cap
    done = run(*words)
    assert (done.returncode, "Doing the step again" in done.stderr) == (0, True), done.stderr
    assert tunefork.compare(tmp_path / "run", sft(**learning))["reasons"] == []


@pytest.mark.exhaustive
def test_on_several_ranks_the_memory_cap_restarts_the_job_or_gives_the_command_to_type(
    command_under_cap, sft, tmp_path
):
    run, words, learning = command_under_cap
    # With room to finish, the probes are remembered. Each rank would otherwise start a new interpreter for them, twice.
    for index in range(2):
        probed = run(
            *words, "--steps=1", f"--device=sim:{index}", f"--out={tmp_path / str(index)}", TORCH_SIM_MEMORY=""
        )
        assert probed.returncode == 0, probed.stderr
    restarted = run(*words, "--nproc=2", f"--out={tmp_path / 'restarted'}")
    assert (restarted.returncode, "Restart 1 of at most 3, with --micro-tokens" in restarted.stderr) == (0, True), (
        restarted.stderr
    )
    assert tunefork.compare(tmp_path / "restarted", sft(**learning))["reasons"] == []
    failed = run(*words, "--nproc=2", "--parallel=fsdp", "--max-restarts=0")
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False), failed.stderr
    advice = shlex.split(failed.stderr.rpartition("Go on with: tunefork ")[2])
    assert advice[:3] == ["resume", str(tmp_path / "run"), "--micro-tokens"]
    done = run(*advice)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'run'}\n"), done.stderr
    assert tunefork.compare(tmp_path / "run", sft(**learning))["reasons"] == []
