"""When a run saves, what it saves, and how it stops when asked to."""

import math
import shutil
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from time import monotonic
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from tunefork._core.errors import PreparationError, RunFailedError, RunStoppedError
from tunefork._core.stopping import asked_to_stop
from tunefork._core.terminal import say, warn
from tunefork._devices import Device
from tunefork._distributed.parallel import Parallel
from tunefork._objectives.base import Objective
from tunefork._runs.folder import CHECKPOINTS, FINAL_CHECKPOINT, Run, resume_command, selection_metric
from tunefork._training.checkpoint_writer import CheckpointWriter, Save, share_a_folder
from tunefork._training.checkpoints import Checkpoint, verified
from tunefork._training.metrics import Metrics
from tunefork._training.micro_batching import TrainingTokenBudget
from tunefork._training.optimizer import Counters, Optimizer
from tunefork._training.rollouts import EarlierWeights
from tunefork._training.schedule import Schedule

_OBJECTIVE, _OPTIMIZER = "objective.", "optimizer."


class Extension(NamedTuple):
    """What a finished run had reached when it began to train on."""

    # Evaluations up to this step do not count against --patience.
    after_step: int = 0
    # The `selection_metric` of its model, if that was evaluated.
    model_score: float | None = None


class CheckpointManager:
    """Every rank calls each method."""

    def __init__(
        self,
        run: Run,
        schedule: Schedule,
        objective: Objective[Any, Any],
        optimizer: Optimizer,
        parallel: Parallel,
        budget: TrainingTokenBudget,
        prompt_format: Mapping[str, Any],
        extension: Extension,
        earlier: EarlierWeights | None = None,
    ) -> None:
        self._earlier = earlier
        self._prompt_format, self._extension = prompt_format, extension
        self._budget = budget
        self._run = run
        self._writer = CheckpointWriter(run, parallel)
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
        self._read_tensors(checkpoint, device)
        self._optimizer.counters = Counters(**checkpoint.state["optimizer"])
        self._best, self._saved_step = checkpoint.state["best"], checkpoint.state["step"]
        for prefix, owner in ((_OBJECTIVE, self._objective), (_OPTIMIZER, self._optimizer.rule)):
            names = [name for name in checkpoint.state["tensors"] if name.startswith(prefix) and self._ranks.is_first]
            state = {name.removeprefix(prefix): checkpoint.read(name) for name in names}
            owner.restore(self._ranks.broadcast_object(state))

    def _tensors(self) -> list[tuple[str, nn.Parameter, Tensor]]:
        return [*self._optimizer.tensors(), *(self._earlier.tensors() if self._earlier else ())]

    def _read_tensors(self, checkpoint: Checkpoint, device: Device) -> None:
        is_shared = share_a_folder(self._run, self._ranks)
        for name, weight, part in self._tensors():
            own = self._parallel.part_of(weight)
            if is_shared:
                part.copy_(checkpoint.read(name, own))
            else:
                whole = checkpoint.read(name) if self._ranks.is_first else torch.empty(own.whole_shape)
                part.copy_(self._ranks.broadcast(whole.to(device.torch))[own.slices])

    def close(self, error: BaseException | None) -> None:
        """However the run ends, while it still holds its folder."""
        self._writer.close(error)

    def has_evaluated(self, step: int) -> bool:
        lines = self._run.metrics if self._ranks.is_first else []
        return self._ranks.broadcast_object(any((line["step"], line["split"]) == (step, "eval") for line in lines))

    def note_evaluation(self, step: int, metrics: Metrics | None) -> bool:
        """Returns whether the evaluation is the best so far. The one before training does not count."""
        if not step or metrics is None:
            return False
        _, loss = selection_metric(metrics)
        if loss < (self._best["eval_loss"] if self._best else math.inf):
            self._best = {"step": step, "eval_loss": loss}
            return True
        if self._best and self._settings.patience:
            self._best["missed"] = [*self._best.get("missed", []), step]
        return False

    @property
    def is_out_of_patience(self) -> bool:
        missed = [step for step in (self._best or {}).get("missed", []) if step > self._extension.after_step]
        return len(missed) >= (self._settings.patience or math.inf)

    def after_step(self, step: int, evaluation: Metrics | None) -> None:
        settings, is_last = self._settings, step == self._schedule.steps
        is_late = monotonic() - self._saved_at >= settings.save_minutes * 60 and not self._writer.is_busy
        # A signal, the clock and a failed save reach each rank at another moment.
        own = [asked_to_stop(), is_late, self._writer.has_failed]
        stop_signal, any_is_late, has_failed = self._ranks.all_reduce_max(own)
        if has_failed:
            self._writer.wait()
        is_best = self.note_evaluation(step, evaluation)
        # The last step's weights are about to be the run's model.
        has_cause = not is_last and (stop_signal or any_is_late or is_best)
        if has_cause or self._schedule.is_due(step, settings.save_every):
            self._save(step, may_overlap=not (stop_signal or is_last))
        if stop_signal and not is_last:
            raise self._stopped(step, stop_signal)

    def finish(self, step: int, device: Device) -> int | None:
        """Saves the last state. With --patience, it then puts the best weights that still exist in place.

        Returns their step, or None if the model that the run had before its extension is still the best.
        """
        self._writer.wait()
        if step > self._saved_step and self._ranks.broadcast_object(self._ranks.is_first and self._has_room()):
            self._save(step, under=FINAL_CHECKPOINT)
        if not self._settings.patience:
            return step
        best, checkpoint = self._ranks.broadcast_object(
            self._best_available(step) if self._ranks.is_first else (0, None)
        )
        stopped = f"Stopped after step {step}, for lack of gain. " if step < self._schedule.steps else ""
        if best is None:
            say(f"{stopped}No later step was better, so the run keeps its model.")
        elif checkpoint:
            say(f"{stopped}The model is that of step {best}, the best.")
            self._read_tensors(checkpoint, device)
        return best

    def _best_available(self, last_step: int) -> tuple[int | None, Checkpoint | None]:
        """The candidates are the weights in place, the checkpoints and an extended run's model. Earlier wins a tie."""
        evaluations = (line for line in self._run.metrics if line["split"] == "eval" and line["step"])
        for score, step in sorted((selection_metric(line)[1], line["step"]) for line in evaluations):
            if self._extension.model_score is not None and self._extension.model_score <= score:
                return None, None
            if step == last_step:
                break
            try:
                return step, verified(self._run.path / CHECKPOINTS / f"step-{step}")
            except (OSError, ValueError):
                if self._best and step == self._best["step"]:
                    warn(f"The best checkpoint, of step {step}, is gone or damaged. The best that is left is used.")
        return last_step, None

    def _has_room(self) -> bool:
        """Whether the disk can hold a final checkpoint beside the model, which matters more and is written next."""
        weights = (each for name, each, _ in self._optimizer.tensors() if name.startswith("weight."))
        size = sum(
            (16 if self._earlier else 12) * math.prod(self._parallel.part_of(each).whole_shape) for each in weights
        )
        if not (has_room := shutil.disk_usage(self._run.path).free > 2 * size):
            warn("The disk has no room for a final checkpoint, so `resume --epochs` would repeat some steps.")
        return has_room

    def save_and_fail(self, step: int, error: PreparationError) -> NoReturn:
        self._writer.wait()
        if step > self._saved_step:
            self._save(step)
        if error.signal_number:
            raise self._stopped(step, error.signal_number, str(error)) from None
        raise RunFailedError(f"{error} Once that is fixed, go on with: {resume_command(self._run)}") from error

    def _stopped(self, step: int, signal_number: int, remark: str = "") -> RunStoppedError:
        sentences = f"Stopped after step {step}.", remark, f"Go on with: {resume_command(self._run)}"
        return RunStoppedError(" ".join(filter(None, sentences)), signal_number)

    def _save(self, step: int, under: str = CHECKPOINTS, may_overlap: bool = False) -> None:
        if asked_to_stop():
            say(f"Saving step {step} before stopping.")
        self._writer.wait()  # First, so that the host never holds two copies.
        state = {
            "optimizer": asdict(self._optimizer.counters),
            "best": deepcopy(self._best),
            "budget": self._budget.state(),
            "prompt_format": self._prompt_format,
        }
        remembered = {}
        if self._ranks.is_first:
            states = {_OBJECTIVE: self._objective.state(), _OPTIMIZER: self._optimizer.rule.state()}
            remembered = {prefix + name: each for prefix, own in states.items() for name, each in own.items()}
        tensors, best_step = self._tensors(), self._best["step"] if self._best else None
        save = Save(step, under, tensors, remembered, state, self._settings.keep_last, best_step)
        self._writer.write(save, may_overlap)
        self._saved_at, self._saved_step = monotonic(), step
