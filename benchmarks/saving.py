"""How long a checkpoint holds training up, and each rank's share of its bytes, in a full fine-tune on CPU ranks.

python -m benchmarks.saving [--source OTHER_CHECKOUT/src] [--parallel ddp] [--ranks 4] [--shape llama-250m]

A callback notes when each step ends. A save's *pause* is the time between two steps. Its *cost* adds what the steps up
to the next save took beyond an undisturbed step, since a save in the background competes with them for the cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.children.random_model import save_random_model
from benchmarks.records import generated_records

_CALLBACK = """
import json, pathlib, time

def note(line):
    with pathlib.Path(__file__).with_name("times.jsonl").open("a") as file:
        print(json.dumps([time.monotonic(), line["seconds"]]), file=file)
"""


def _train(options: argparse.Namespace, folder: Path) -> None:
    data, model = folder / "records.jsonl", folder / "model"
    data.write_text("\n".join(map(json.dumps, generated_records({"prompt": 8, "completion": 8}, 64))))
    save_random_model(options.shape, data, model)
    (folder / "timing.py").write_text(_CALLBACK)
    # The last stretch is a step short, so that no save is due at the end.
    steps = options.every * (options.saves + 1) - 1
    words = (
        f"sft --device cpu --adapter none --precision fp32 --train-tokens none --batch-size {options.ranks} "
        f"--nproc {options.ranks} --parallel {options.parallel} --steps {steps} --save-every {options.every} "
        "--keep-last 1 --callbacks timing.py:note --model model --data records.jsonl --out run"
    )
    environment = os.environ | ({"PYTHONPATH": str(options.source.absolute())} if options.source else {})
    command = [sys.executable, "-m", "tunefork", *words.split()]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    print(*(line for line in done.stderr.splitlines() if "checkpoint" in line), sep="\n", end="")


def _report(folder: Path, every: int) -> None:
    (checkpoint,) = folder.glob("run/checkpoints/step-*")
    sizes = Counter[int]()
    for path in checkpoint.iterdir():
        sizes[int(path.name.split("-")[1]) - 1 if path.name.startswith("shard-") else 0] += path.stat().st_size
    shares = ", ".join(f"rank {rank} {size / sizes.total():.3f}" for rank, size in sorted(sizes.items()))
    print(f"\nA checkpoint has {sizes.total() / 1e9:.2f} GB, written by: {shares}")
    ends, seconds = zip(*map(json.loads, (folder / "times.jsonl").read_text().splitlines()), strict=True)
    usual = median(ends[index] - ends[index - 1] for index in range(1, every))
    print(f"An undisturbed step takes {usual:.2f} s")
    for step in range(every, len(ends), every):
        pause = ends[step] - ends[step - 1] - seconds[step]
        later = ends[step : step + every]
        cost = later[-1] - ends[step - 1] - len(later) * usual
        print(f"The save after step {step}: pause {pause:.2f} s, cost {cost:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, help="the src folder of another version of tunefork")
    parser.add_argument("--shape", default="llama-250m")
    parser.add_argument("--parallel", default="fsdp", choices=["fsdp", "ddp"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--every", type=int, default=4, help="steps between saves, at least 2")
    parser.add_argument("--saves", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _train(options, Path(folder))
        _report(Path(folder), options.every)


if __name__ == "__main__":
    main()
