"""Finding the records that a run held out, for an `eval` that is given no data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tunefork._config.rewards import BUILT_IN_REWARDS
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say, warn
from tunefork._data import Dataset
from tunefork._data.account import counted
from tunefork._data.splitting import hold_out_ranks
from tunefork._evaluation.settings import EvalSettings
from tunefork._job.inputs import Inputs, of_records
from tunefork._job.job import Job
from tunefork._job.stored import Training, training_of
from tunefork._runs.folder import Run, run_and_step, run_of_model
from tunefork._runs.held_out import held_out_rows

_WAY_OUT = "Give the records to evaluate with --data."


@dataclass(frozen=True)
class HeldOut:
    run: Run
    training: Training

    def settings_for(self, asked: EvalSettings) -> EvalSettings:
        """With the files that hold the records. A run that learned from rewards is judged by those."""
        trained = self.training.settings
        found: dict[str, Any] = {"data": trained.eval_data or trained.data}
        if (rewards := getattr(trained, "reward", None)) and not (asked.metric or asked.choices):
            # A run's folder may come from someone else, and must not make its user run code or ask a server.
            if (
                trained.tool_functions
                or trained.judge
                or any(each.partition(":")[0] not in BUILT_IN_REWARDS for each in rewards)
            ):
                raise RefusedError(
                    f"The run learned from {', '.join(rewards)}. Name that again with --metric, with any --tools or "
                    "--judge, since eval runs nothing that you do not name."
                )
            found |= {"metric": rewards, "reward_weights": getattr(trained, "reward_weights", None)}
        return asked.model_copy(update=found)

    def among(self, data: Dataset, job: Job[Any]) -> Dataset:
        """`data` is all the records of those files, as the `job` has read them."""
        setting = "eval_data" if self.training.settings.eval_data else "data"
        now = Inputs([of_records(setting, each) for each in job.data_sources])
        if changes := now.changed_since(self.training.inputs):
            raise RefusedError(f"{changes[0]} has changed since the run held records out of it. {_WAY_OUT}")
        if setting == "eval_data":
            return data
        if (rows := held_out_rows(self.run)) is not None:
            held = with_rows(data, np.array(rows))
        else:
            held = self._by_stored_split(data)
        if not len(held):
            raise RefusedError(f"None of the run's held-out records can be evaluated in this way. {_WAY_OUT}")
        if (lost := self.run.info["eval_data"]["kept"] - held.counts.kept) > 0:
            warn(f"{lost:,} of the run's held-out records cannot be evaluated in this way, and are left out.")
        say(f"Of those, the {counted(held.counts.kept)} that the run held out will be evaluated.")
        return held

    def _by_stored_split(self, data: Dataset) -> Dataset:
        """Such a split counts among the usable records, so those must be the ones that training could use."""
        info = self.run.info
        usable = sum(info["data"].get(name, 0) for name in ("kept", "held_out", "left_out"))
        if info.get("split") is None or usable != data.counts.kept:
            raise RefusedError(f"The run in {self.run.path} does not say which records it held out. {_WAY_OUT}")
        return hold_out_ranks(data, info["split"])[1]


def find_held_out(asked: EvalSettings) -> HeldOut | None:
    """None where only benchmarks are to be run."""
    run = run_of_model(run_and_step(Path(asked.model))[0])
    training = run and training_of(str(run.path), asked.base)
    if run and training and (training.settings.eval_data or training.settings.eval_share):
        return HeldOut(run, training)
    if asked.benchmark and not (asked.metric or asked.choices):
        return None
    cause = "held out no records (--eval-share or --eval-data)" if run else "is no run, so it has no held-out records"
    raise RefusedError(f"{asked.model} {cause}. {_WAY_OUT}")


def with_rows(data: Dataset, rows: np.ndarray) -> Dataset:
    parts = (
        replace(part, taken=part.taken[np.isin(part.column("row") + part.first_row, rows)], is_split_off=True)
        for part in data.parts
    )
    return Dataset(list(parts))


def rows_of(data: Dataset) -> np.ndarray:
    return np.unique(np.concatenate([part.column("row") + part.first_row for part in data.parts]))
