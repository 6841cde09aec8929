"""Count a step on the simulator. Both trainers run in this process, which holds the simulator's counters."""

import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch_sim

import tunefork._cli
from benchmarks.children import trl_run
from benchmarks.children.random_model import save_random_model
from benchmarks.children.stand_ins import accelerator_path
from benchmarks.children.trl_metrics import StepLog
from benchmarks.children.trl_trainers import TRAINERS
from benchmarks.methods import METHODS
from benchmarks.process import BenchmarkError, Child
from benchmarks.records import generated_records
from benchmarks.shapes import NARROW, PREFIX
from benchmarks.trial import Trial
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Workload
from tunefork._runs.writer import RunWriter

_LENGTH = 128
_STEPS = 2


class _WorkloadHere(Workload):
    def _with_random_model(self) -> "_WorkloadHere":
        save_random_model(self.model.removeprefix(PREFIX), self.records, self.folder / "model")
        return replace(self, model=str(self.folder / "model"))

    def _tunefork(self, command: str, *flags: object) -> Child:
        with redirect_stdout(io.StringIO()) as stdout:
            status = tunefork._cli.main([command, "--model", self.model, *map(str, flags)])
        return Child(status or 0, stdout.getvalue(), "", 0, 0, 0).checked(f"tunefork {command}")


class _CountingLog(StepLog):
    """Leaves out what the log itself asks of the device."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.spent: list[list[int]] = []
        self._last = _counters()

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        self.spent.append((_counters() - self._last).tolist())
        super().on_log(*args, **kwargs)
        self._last = _counters()


def workload_of(method_name: str, folder: Path, device: str) -> Workload:
    method = METHODS[method_name]
    cut = [] if method.samples else ["--max-length", str(_LENGTH)]
    work = _WorkloadHere(folder, method_name, PREFIX + NARROW, cut, "lora", "fp32", device, threads=1)
    return work.prepared(generated_records(method.generated(_LENGTH), _STEPS * method.batch_size))


def count_step(method_name: str, folder: Path, device: str) -> tuple[list[int], list[int]]:
    """Calls and synchronisations, of tunefork and of TRL, from one step's log line to the next."""
    work = workload_of(method_name, folder, device)
    ours, our_counts = count_tunefork(work)
    log = _CountingLog(work.trl_metrics)
    with redirect_stdout(sys.stderr):
        trl_run.train(work, TrlSettings(work.method.batch_size * TRAINERS[method_name].items_per_row), log)
    if problem := work.checked(Trial(log.lines), ours).problem:
        raise BenchmarkError(f"In {method_name}, TRL did other work than tunefork: {problem}")
    return our_counts, log.spent[_STEPS - 1]


def count_tunefork(work: Workload) -> tuple[Trial, list[int]]:
    readings, log, emulation = {}, RunWriter.log, np.zeros(2, dtype=int)

    def as_one_call(kernel: Callable[[], Any]) -> Any:
        before, result = _counters(), kernel()
        emulation[:] += _counters() - before - (1, 0)
        return result

    def read_and_log(writer: RunWriter, metrics: dict[str, Any]) -> None:
        readings[metrics["split"], metrics["step"]] = _counters() - emulation
        log(writer, metrics)

    with patch.object(RunWriter, "log", read_and_log), accelerator_path(as_one_call):
        trial = work.run_tunefork()
    return trial, (readings["train", _STEPS] - readings["train", _STEPS - 1]).tolist()


def _counters() -> np.ndarray:
    return np.array([torch_sim.operator_calls(), torch_sim.synchronizations()])
