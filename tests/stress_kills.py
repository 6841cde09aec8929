"""Kill runs with SIGKILL at random moments, and check that each ends as the unbroken run does.

    python tests/stress_kills.py [KILLS] [SEED]

Half of the kills wait for a checkpoint to be under way. Runs are forked from this process, which has imported
everything and computed nothing, so that kills fall in the run and not in Python's start-up.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from multiprocessing import get_context
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1")

import transformers.models.llama.modeling_llama  # noqa: F401
from oracles import column
from tiny import save_tiny_model, uneven_records, write_jsonl

import tunefork
import tunefork._commands.train.run
from tunefork._core import terminal

STEPS = 12
terminal.stderr.quiet = True


def start(job, *arguments):
    process = get_context("fork").Process(target=job, args=arguments)
    process.start()
    return process


def finish(job, *arguments):
    process = start(job, *arguments)
    process.join()
    assert process.exitcode == 0


def train_or_resume(out, adapter):
    if (out / "run.json").exists():
        tunefork.resume(out)
    else:
        inputs = {"model": out.parent / "model", "data": out.parent / "data", "eval_data": out.parent / "data"}
        learning = {"adapter": adapter, "steps": STEPS, "batch_size": 4, "lr": 1e-3, "eval_every": 5}
        tunefork.sft(**inputs, **learning, out=out, save_every=2, device="cpu", precision="fp32")


def kill_once(out, adapter, longest, chance):
    """Where the kill fell; None if the run finished first."""

    def is_saving():
        return any((out / "checkpoints").glob(".*partial*"))

    process = start(train_or_resume, out, adapter)
    process.join(chance.uniform(0, longest))
    if chance.random() < 0.5:
        while process.is_alive() and not is_saving():
            time.sleep(0.0002)
        time.sleep(chance.uniform(0, 0.003))
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    if process.exitcode == 0:
        return None
    return "in a save" if is_saving() else "elsewhere in a run" if (out / "run.json").exists() else "before the run"


def outcome(out):
    run = tunefork.Run(out)
    (weights,) = run.model_path.glob("*.safetensors")
    assert column(run, "step") == list(range(1, STEPS + 1))
    return weights.read_bytes(), [(line["step"], line["split"], line["loss"]) for line in run.metrics]


def main(kills=50, seed=0):
    chance, fallen, runs = random.Random(seed), Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        finish(save_tiny_model, folder / "model")
        write_jsonl(folder / "data", uneven_records(13))
        for adapter in ("lora", "none"):
            began = time.monotonic()
            finish(train_or_resume, folder / adapter, adapter)
            longest = time.monotonic() - began
        while fallen.total() < kills:
            runs += 1
            out, adapter = folder / f"broken-{runs}", ("lora", "none")[runs % 2]
            while fallen.total() < kills and (where := kill_once(out, adapter, longest, chance)):
                fallen[where] += 1
            finish(train_or_resume, out, adapter)
            assert outcome(out) == outcome(folder / adapter), f"run {runs} differs from the unbroken one"
    print(f"{fallen.total()} kills {dict(fallen)}; all {runs} runs ended bit for bit as the unbroken one")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
