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
from benchmarks.methods import METHODS
from benchmarks.process import BenchmarkError

DEVICE = "sim"
_NOTE = (
    "TRL has the settings that make its counts lowest: the whole step in one micro-batch, and no checkpointing. It logs"
    " every step, as tunefork does. ACCELERATE_TORCH_DEVICE puts it on the simulator, and USE_HUB_KERNELS is off,"
    " since the `kernels` package knows no such device. Calls are kernels and copies, not views; a"
    " foreach operator counts once for each tensor."
    " TRL's AdamW is fused, and tunefork's is not on a device that it does not know, such as this one."
)


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--method", choices=METHODS, action="append", help="default: all")
    args = parser.parse_args(words)
    # torch looks for the simulator as it is imported.
    os.environ.update(TORCH_SIM=DEVICE, ACCELERATE_TORCH_DEVICE=f"{DEVICE}:0", USE_HUB_KERNELS="NO")
    from benchmarks.children.counting import count_step

    counts = {}
    for method in args.method or METHODS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                counts[method] = count_step(method, Path(folder), DEVICE)
            except BenchmarkError as error:
                sys.exit(str(error))
    print(report.calls_table(counts), _NOTE, sep="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
