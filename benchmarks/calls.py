"""The operator calls and host synchronisations of one training step on the simulator, tunefork beside TRL.

An accelerator waits for Python between small kernels, and Python waits for it at each synchronisation. The counts
depend on a model's depth and hardly on its width, so the model is a narrow one with SmolLM2-135M's layers and heads.
The steps are those of `python -m benchmarks`, with LoRA in fp32, and the second is counted.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.methods import FOR_A_RANDOM_MODEL
from benchmarks.process import BenchmarkError
from benchmarks.workload import SIMULATOR, TRL_ON_THE_SIMULATOR

_NOTE = (
    "TRL has the settings that make its counts lowest: the whole step in one micro-batch, and no checkpointing. It logs"
    " every step, as tunefork does. Calls are kernels and copies, not views; a foreach operator counts once for each"
    " tensor. Both sides have fused AdamW. tunefork takes an accelerator's kernels, variable-length attention and the"
    " compiled pointwise ones, each of which is emulated and counts as one call. No graph is replayed."
)


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--method", choices=FOR_A_RANDOM_MODEL, action="append", help="default: all")
    args = parser.parse_args(words)
    # torch looks for the simulator as it is imported.
    os.environ.update(TRL_ON_THE_SIMULATOR, TORCH_SIM=SIMULATOR)
    from benchmarks.children.counting import count_step

    counts = {}
    for method in args.method or FOR_A_RANDOM_MODEL:
        with tempfile.TemporaryDirectory() as folder:
            try:
                counts[method] = count_step(method, Path(folder), SIMULATOR)
            except BenchmarkError as error:
                sys.exit(str(error))
    print(report.calls_table(counts), _NOTE, sep="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
