"""Log a TRL trainer's steps as tunefork does, whatever its method."""

import json
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class TimeIsUp(BaseException):
    """Not an `Exception`, so that no library on the way takes it for its own."""


def _time_is_up(*_: Any) -> NoReturn:
    raise TimeIsUp


class StepLog(TrainerCallback):
    """A step runs from the last step's log line to its own, so it holds the collation and waits for the device."""

    def __init__(self, path: Path, time_limit: float | None = None) -> None:
        self.path = path
        self.time_limit = time_limit
        self.lines: list[dict[str, Any]] = []
        self.counts: Counter[str] = Counter()
        """What the trainer has counted in the current step."""
        self._seconds_before = 0.0
        self._started = 0.0

    @contextmanager
    def before_training(self) -> Iterator[None]:
        """Time training work that is done ahead, as part of the first step."""
        self._start_clock()
        yield
        self.stop_alarm()
        self._seconds_before = time.perf_counter() - self._started

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.path.write_text("")
        self._start_clock()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" not in logs:
            return
        seconds = time.perf_counter() - self._started
        if state.global_step == state.max_steps:
            self.stop_alarm()
        line = {"step": state.global_step, "split": "train", "seconds": seconds}
        line |= {name: logs[name] for name in ("loss", "grad_norm")}
        line |= {name: int(count) for name, count in self.counts.items()}
        if args.device.type not in ("cpu", "mps"):  # Neither has an allocator that keeps a peak.
            line["peak_memory_bytes"] = torch.accelerator.max_memory_allocated()
        self.lines.append(line)
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.counts.clear()
        self._started = time.perf_counter()

    def stop_alarm(self) -> None:
        if self.time_limit:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _start_clock(self) -> None:
        if self.time_limit:
            signal.signal(signal.SIGALRM, _time_is_up)
            signal.setitimer(signal.ITIMER_REAL, max(self.time_limit - self._seconds_before, 1e-3))
        self._started = time.perf_counter() - self._seconds_before
