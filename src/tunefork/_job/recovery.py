"""Whether a training job starts again after a rank has died or run out of memory, and from where."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tunefork._config import TrainSettings, flag
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._distributed.launch import Failure
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.stored import Resumption
from tunefork._runs.folder import Run, holding, resume_command
from tunefork._runs.writer import RunWriter


class Recovery:
    """Host 0's launcher calls it after each such failure. It alone reads the run, which other hosts may not see."""

    def __init__(self, settings: TrainSettings, is_resumed: bool) -> None:
        self._given, self._most = settings.model_dump(mode="json"), settings.max_restarts
        # None until the folder holds this job's run, and not the one that --overwrite is to replace.
        self._run = Run(settings.out) if settings.out and is_resumed else None
        self._restarts = 0
        self._died_after: int | None = None
        self._changes: dict[str, Any] = {"settings": {}, "record": None, "has_model": False}

    def __call__(self, cause: Failure, note: Mapping[str, Any]) -> dict[str, Any]:
        """The `settings` that change, the `record` of the run to resume if there is one, and whether it `has_model`."""
        changes, less = self._changes, cause.retry_with or {}
        if "out" in note:
            changes["settings"]["out"] = note["out"]
        if note.get("has_begun"):
            self._run = run = Run(Path(changes["settings"].get("out") or self._given["out"]))
            # What the ranks have filled in, such as the model's commit, stays as it is.
            filled = {name: value for name, value in run.config.items() if value != self._given.get(name)}
            changes["settings"] |= filled | {"overwrite": False}
            changes["record"] = {key: run.info.get(key) for key in ("prompt_format", "split", "device", "choices")}
            changes["has_model"] = has_its_model(run)
        self._count(cause)
        changes["settings"] |= less
        flags = " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in less.items())
        restarting = f"Restart {self._restarts} of at most {self._most}"
        warn(f"A rank ran out of memory. {restarting}, with {flags}." if less else f"{cause.message} {restarting}.")
        return changes

    def _count(self, cause: Failure) -> None:
        """Raises if there is to be no restart."""
        run, reason = self._run, None
        step = max((line["step"] for line in run.metrics), default=0) if run else -1
        if self._restarts >= self._most:
            reason = f"--max-restarts {self._most} allows no {'further ' * bool(self._most)}restart."
        elif not cause.retry_with and step == self._died_after:
            reason = "The job ended at the same place before, so it is not restarted again."
        if reason and cause.retry_with:  # Its message ends in the command that needs less.
            raise RunFailedError(f"{reason} {cause.message}")
        if reason:
            raise RunFailedError(f"{cause.message} {reason}{f' Go on with: {resume_command(run)}' if run else ''}")
        self._restarts += 1
        self._died_after = None if cause.retry_with else step


def resumption_of(info: Mapping[str, Any], renewed: Collection[str] = ()) -> Resumption:
    """`info` is what run.json holds."""
    prompt_format = PromptFormat.model_validate(info["prompt_format"])
    return Resumption(prompt_format, renewed, info.get("split"), info["device"]["name"], info["choices"])


def has_its_model(run: Run) -> bool:
    """While a finished run trains on, `model/` is the old one."""
    return run.model_path.is_dir() and not run.info.get("extension")


def complete(run: Run) -> None:
    """For a run that was killed after saving `model/`. That is written atomically, so only the status is stale."""
    from tunefork._runs.report import write_report

    with holding(run.path):
        RunWriter(run, writes=True, replaces=False).complete()
    write_report([run.path])
    say("The run had written its model, and is now marked as finished.")


def refuse_a_restart_by_torchrun(settings: TrainSettings) -> None:
    """torchrun repeats the command as it was. With a plain --out, the guard refuses that."""
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and (settings.overwrite or not settings.out):
        harm = "replace its run" if settings.out else "begin a second run"
        raise RefusedError(
            f"torchrun has restarted the job, which would {harm}. "
            "Go on with `tunefork resume`. Ranks that --nproc starts go on from their checkpoint by themselves."
        )
