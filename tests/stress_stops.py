"""Stop runs and exports at random moments, and check that each ends as the unbroken one does.

    python tests/stress_stops.py [STOPS] [SEED]

Each signal takes its turn, with the command's pipes open or closed. A stop falls anywhere, or waits for a checkpoint,
the final save or an export's swap to be under way. The commands are forked from this process, which has imported
everything and computed nothing, so that stops fall in the work and not in Python's start-up.

Checkpoints are written in the background, small as they are. One stop in ten is a kill of one rank of two, while they
write their shards.
"""

import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1")

import torch.distributed.checkpoint  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
from oracles import column
from tiny import save_tiny_model, uneven_records, write_jsonl

import tunefork
import tunefork._export.exporting
import tunefork._job.trainer
from tunefork._cli import main as command
from tunefork._training import checkpoint_writer
from tunefork._training.checkpoints import verified

checkpoint_writer.SMALLEST_IN_BACKGROUND = 0

STEPS = 12
SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL
# Where a stop may wait to fall, and what is there at that moment.
MOMENTS = {
    "anywhere in a run": None,
    "in a checkpoint": "run/checkpoints/.*partial*",
    "in the final save": "run/.model.partial*",
    "after the final save": "run/model",
    "anywhere in an export": None,
    "at an export's end": ".export.partial*/README.md",
}


class Command:
    def __init__(self, *words, variables=()):
        self._reader, writer = os.pipe()
        self.process = get_context("fork").Process(target=self._run, args=(writer, list(map(str, words)), variables))
        self.process.start()
        os.close(writer)

    def _run(self, writer, words, variables):
        os.environ.update(variables)
        os.close(self._reader)
        for descriptor in (1, 2):
            os.dup2(writer, descriptor)
        for number in SIGNALS[:-1]:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        sys.exit(command(words))

    def stop(self, number, closes_pipe):
        """Gives the exit status."""
        if closes_pipe:
            os.close(self._reader)
        os.kill(self.process.pid, number)
        self.process.join(60)
        if not closes_pipe:
            os.close(self._reader)
        # An export whose result cannot be printed ends with 141.
        assert self.process.exitcode in (0, 141, -number, 128 + number), self.process.exitcode
        return self.process.exitcode

    def finish(self, may_fail=False):
        """Gives the seconds that it took from now."""
        began = time.monotonic()
        with os.fdopen(self._reader) as output:
            said = output.read()
        self.process.join()
        assert self.process.exitcode == 0 or may_fail, said
        return time.monotonic() - began


def train_or_resume(folder, adapter):
    return Command(*training_words(folder, adapter))


def training_words(folder, adapter):
    if (folder / "run" / "run.json").exists():
        return "resume", folder / "run"
    model, data = folder.parent / "model", folder.parent / "data"
    learning = f"--adapter {adapter} --steps {STEPS} --batch-size 4 --lr 1e-3 --eval-every 5 --save-every 4"
    places = "--model", model, "--data", data, "--eval-data", data, "--out", folder / "run"
    return "sft", *places, *learning.split(), "--device=cpu", "--precision=fp32"


def two_ranks(folder):
    """As torchrun would start them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    words = *training_words(folder, "none"), "--parallel=fsdp"
    return [Command(*words, variables=meeting | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]


def kill_a_rank_in_a_save(folder, chance):
    """Whether a save was under way. The other rank must end by itself, and leave no checkpoint but whole ones."""
    left = set(folder.glob(shards := "run/checkpoints/.*partial*/shard-*"))
    victim, other = chance.sample(two_ranks(folder), 2)
    while victim.process.is_alive():
        with suppress(FileNotFoundError):  # A folder was renamed under the search.
            if set(folder.glob(shards)) - left:
                break
        time.sleep(0.0002)
    time.sleep(chance.uniform(0, 0.02))
    if was_alive := victim.process.is_alive():
        victim.stop(signal.SIGKILL, closes_pipe=False)
    else:
        victim.finish()
    other.finish(may_fail=was_alive)
    for checkpoint in folder.glob("run/checkpoints/step-*"):
        verified(checkpoint)
    return was_alive


def kill_ranks(root, kills, chance):
    for rank in two_ranks(root / "sharded"):
        rank.finish()
    fallen = runs = 0
    while fallen < kills:
        folder = root / f"sharded-{(runs := runs + 1)}"
        for _ in range(min(3, kills - fallen)):
            fallen += not (folder / "run" / "model").exists() and kill_a_rank_in_a_save(folder, chance)
        for rank in two_ranks(folder):
            rank.finish()
        assert outcome(folder) == outcome(root / "sharded"), f"run {runs} on two ranks differs from the unbroken one"
    return fallen, runs


def export(folder):
    return Command("export", folder / "run", "--out", folder / "export", "--overwrite", "--device=cpu")


def stop_once(running, folder, moment, longest, number, chance):
    """Whether the command was still there to be stopped."""
    if awaited := MOMENTS[moment]:
        while running.process.is_alive() and not any(folder.glob(awaited)):
            time.sleep(0.0002)
        time.sleep(chance.uniform(0, 0.003))
    else:
        running.process.join(chance.uniform(0.05, longest))
    if not running.process.is_alive():
        running.finish()
        return False
    status = running.stop(number, closes_pipe=chance.random() < 0.5)
    if status == 128 + number and "export" not in moment and (folder / "run" / "run.json").exists():
        run = tunefork.Run(folder / "run")
        if run.info["status"] == "stopped" and (steps := column(run, "step")):
            assert (run.path / "checkpoints" / f"step-{steps[-1]}").is_dir(), "a stop lost a step"
    return True


def outcome(folder):
    run = tunefork.Run(folder / "run")
    (weights,) = run.model_path.glob("*.safetensors")
    assert (column(run, "step"), run.info["status"]) == (list(range(1, STEPS + 1)), "finished")
    return weights.read_bytes(), [(line["step"], line["split"], line["loss"]) for line in run.metrics]


def exported(folder):
    return {path.name: path.read_bytes() if path.name != "README.md" else b"" for path in folder.glob("export/*")}


def main(stops=200, seed=0):
    chance, numbers, fallen, runs = random.Random(seed), cycle(SIGNALS), Counter(), 0
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        saving = get_context("fork").Process(target=save_tiny_model, args=[root / "model"])
        saving.start()
        saving.join()
        write_jsonl(root / "data", uneven_records(13))
        for adapter in ("lora", "none"):
            run_seconds, export_seconds = (
                train_or_resume(root / adapter, adapter).finish(),
                export(root / adapter).finish(),
            )
        kills = -(-stops // 10)
        while fallen.total() < stops - kills:
            runs += 1
            folder, adapter = root / f"broken-{runs}", ("lora", "none")[runs % 2]
            for moment in ("anywhere in a run", "in a checkpoint", "anywhere in a run", chance.choice([*MOMENTS][2:4])):
                if not (folder / "run" / "model").exists():
                    running = train_or_resume(folder, adapter)
                    fallen[moment] += stop_once(running, folder, moment, run_seconds, next(numbers), chance)
            train_or_resume(folder, adapter).finish()
            assert outcome(folder) == outcome(root / adapter), f"run {runs} differs from the unbroken one"
            export(folder).finish()
            for moment in ("at an export's end", "anywhere in an export"):
                fallen[moment] += stop_once(export(folder), folder, moment, export_seconds, next(numbers), chance)
                assert exported(folder) == exported(root / adapter), f"the export of run {runs} is not whole"
            export(folder).finish()
            assert sorted(path.name for path in folder.iterdir()) == ["export", "run"]
        fallen["in a sharded checkpoint"], on_ranks = kill_ranks(root, kills, chance)
        runs += on_ranks
    print(f"{fallen.total()} stops {dict(fallen)}; all {runs} runs and exports ended bit for bit as the unbroken one")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
