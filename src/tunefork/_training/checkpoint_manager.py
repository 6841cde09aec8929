"""When a run saves, what it saves, and how it stops when asked to."""

import math
from collections import deque
from dataclasses import asdict
from itertools import chain
from time import monotonic
from typing import Any, NoReturn

import torch

from tunefork._core.errors import PreparationError, RunFailedError, RunStoppedError
from tunefork._core.files import flush_to_disk
from tunefork._core.stopping import asked_to_stop
from tunefork._core.terminal import say
from tunefork._devices import Device
from tunefork._distributed.parallel import Parallel
from tunefork._objectives.base import Objective
from tunefork._runs.folder import CHECKPOINTS, METRICS, Run, resume_command
from tunefork._training.checkpoints import Checkpoint, CheckpointStore
from tunefork._training.micro_batching import TrainingTokenBudget
from tunefork._training.optimizer import Counters, Optimizer
from tunefork._training.schedule import Schedule

_OBJECTIVE = "objective."


class CheckpointManager:
    """Every rank calls each method; only rank 0 touches the folder."""

    def __init__(
        self,
        run: Run,
        schedule: Schedule,
        objective: Objective[Any, Any],
        optimizer: Optimizer,
        parallel: Parallel,
        budget: TrainingTokenBudget,
    ) -> None:
        self._budget = budget
        self._run = run
        self._store = CheckpointStore(run.path / CHECKPOINTS)
        self._schedule = schedule
        self._settings = schedule.settings
        self._objective = objective
        self._optimizer = optimizer
        self._parallel = parallel
        self._ranks = parallel.ranks
        self._best: dict[str, Any] | None = None
        self._saved_at = monotonic()
        self._saved_step = 0

    def restore(self, checkpoint: Checkpoint, device: Device) -> None:
        for name, weight, part in self._optimizer.tensors():
            whole = checkpoint.read(name) if self._ranks.is_first else torch.empty(weight.shape)
            part.copy_(self._parallel.shard_of(self._ranks.broadcast(whole.to(device.torch))))
        self._optimizer.counters = Counters(**checkpoint.state["optimizer"])
        self._best, self._saved_step = checkpoint.state["best"], checkpoint.state["step"]
        names = [name for name in checkpoint.state["tensors"] if name.startswith(_OBJECTIVE) and self._ranks.is_first]
        state = self._ranks.broadcast_object({name.removeprefix(_OBJECTIVE): checkpoint.read(name) for name in names})
        self._objective.restore(state)

    def has_evaluated(self, step: int) -> bool:
        lines = self._run.metrics if self._ranks.is_first else []
        return self._ranks.broadcast_object(any((line["step"], line["split"]) == (step, "eval") for line in lines))

    def note_evaluation(self, step: int, loss: float | None) -> bool:
        """Whether it is the best so far of a trained model."""
        if not step or loss is None or not loss < (self._best["eval_loss"] if self._best else math.inf):
            return False
        self._best = {"step": step, "eval_loss": loss}
        return True

    def after_step(self, step: int, eval_loss: float | None) -> None:
        settings, is_last = self._settings, step == self._schedule.steps
        is_late = monotonic() - self._saved_at >= settings.save_minutes * 60
        # A signal, and the clock, reach each rank at another moment.
        stop_signal, any_is_late = self._ranks.all_reduce_max([asked_to_stop(), is_late])
        is_best = self.note_evaluation(step, eval_loss)
        # The last step's weights are about to be the run's model.
        has_cause = not is_last and (stop_signal or any_is_late or is_best)
        if has_cause or self._schedule.is_due(step, settings.save_every):
            self._save(step)
        if stop_signal and not is_last:
            raise self._stopped(step, stop_signal)

    def save_and_fail(self, step: int, error: PreparationError) -> NoReturn:
        if step > self._saved_step:
            self._save(step)
        if error.signal_number:
            raise self._stopped(step, error.signal_number, str(error)) from None
        raise RunFailedError(f"{error} Once that is mended, go on with: {resume_command(self._run)}") from error

    def _stopped(self, step: int, signal_number: int, remark: str = "") -> RunStoppedError:
        sentences = f"Stopped after step {step}.", remark, f"Go on with: {resume_command(self._run)}"
        return RunStoppedError(" ".join(filter(None, sentences)), signal_number)

    def _save(self, step: int) -> None:
        tensors = ((name, self._parallel.full_tensor(weight, part)) for name, weight, part in self._optimizer.tensors())
        if self._ranks.is_first:
            if asked_to_stop():
                say(f"Saving step {step} before stopping.")
            flush_to_disk(self._run.path / METRICS)
            budget = {"micro_tokens": self._budget.micro_tokens, "recompute": self._budget.recompute}
            state = {"optimizer": asdict(self._optimizer.counters), "best": self._best, "budget": budget}
            remembered = ((_OBJECTIVE + name, tensor) for name, tensor in self._objective.state().items())
            self._store.save(step, chain(tensors, remembered), state, self._parallel.file_size)
            self._store.prune(self._settings.keep_last, self._best["step"] if self._best else None)
        else:
            deque(tensors, maxlen=0)  # Rank 0 needs this rank's shards.
        self._ranks.barrier()
        self._saved_at, self._saved_step = monotonic(), step
