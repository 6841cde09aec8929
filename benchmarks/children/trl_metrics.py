"""Log a TRL trainer's steps as tunefork does, whatever its method."""

import json
import signal
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class StepLog(TrainerCallback):
    """A step runs from the last step's log line to its own, so it holds the collation and waits for the device."""

    def __init__(self, path: Path, time_limit: float | None) -> None:
        self.path = path
        self.time_limit = time_limit
        self.extras: dict[str, Any] = {}
        """What the trainer adds to the current step's line."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.path.write_text("")
        # SIGALRM has no handler, so it ends the process at once, even inside a long kernel.
        signal.setitimer(signal.ITIMER_REAL, self.time_limit or 0)
        self.started = time.perf_counter()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" not in logs:
            return
        seconds = time.perf_counter() - self.started
        if state.global_step == state.max_steps:
            signal.setitimer(signal.ITIMER_REAL, 0)
        line = {"step": state.global_step, "split": "train", "loss": logs["loss"], "seconds": seconds}
        line |= {name: value.item() for name, value in self.extras.items()}
        if args.device.type not in ("cpu", "mps"):  # Neither has an allocator that keeps a peak.
            line["peak_memory_bytes"] = torch.accelerator.max_memory_allocated()
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.started = time.perf_counter()
