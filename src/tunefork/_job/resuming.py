"""Resuming a run: going on from a run's last whole checkpoint, on the same hardware or on other."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from tunefork._config import HardwareSettings, Settings, TrainSettings, flag
from tunefork._config.reading import read_settings, refuse_unknown
from tunefork._config.rewards import rubric_file
from tunefork._config.settings import REWARD_SETTINGS, JudgeSettings, ParallelSettings
from tunefork._config.types import AbsolutePath, ModelName, Sources, as_list
from tunefork._core.errors import RefusedError
from tunefork._core.streams import forgiving
from tunefork._core.terminal import say
from tunefork._distributed.launch import is_first_rank, is_launched_outside
from tunefork._generation.settings import ServerUrls
from tunefork._job.launching import launch_training
from tunefork._job.recovery import complete, has_its_model, resumption_of
from tunefork._job.stored import stored_settings
from tunefork._objectives.methods import find_method, refuse_incompatible
from tunefork._runs.folder import Run, open_run, refuse_if_live
from tunefork._training.schedule import Schedule


class MovedFiles(Settings):
    """Files that have moved; their contents must be the same"""

    model: ModelName | None = None
    """Where the model that the run began with now is."""
    base: ModelName | None = None
    """Where the base model now is. It differs from --model if the run began with an adapter."""
    data: Sources | None = None
    """Where the data now is."""
    eval_data: Sources | None = None
    """Where the held-out data now is."""
    chat_template: AbsolutePath | None = None
    """Where the chat template now is."""
    reward: list[str] | None = None
    """Where the rewards now are, or fixed ones."""
    tokenizer: ModelName | None = None
    """Where the tokenizer now is."""
    callbacks: list[str] | None = None
    """Where the callbacks now are, or others."""
    loss: str | None = None
    """Where your own loss now is."""
    optimizer: str | None = None
    """Where your own optimizer now is."""
    eval_metric: list[str] | None = None
    """Where the metrics now are, or fixed ones."""
    tools: list[str] | None = None
    """Where the tools now are, or fixed ones with the same schemas."""
    teacher: ModelName | None = None
    """Where the teacher now is."""
    judge: str | None = None
    """Where the judge now is."""
    judge_endpoint: str | None = None
    """Where the judge's server now is."""
    sampler: ServerUrls | None = None
    """Where the vLLM servers now are."""
    sampler_folder: AbsolutePath | None = None
    """Where to put the weights for them."""
    sampler_timeout: float | None = None
    """How long to wait for them."""


class ExtensionSettings(Settings):
    """Training a finished run on"""

    epochs: float | None = Field(None, gt=0)
    """Passes over the data in all. The old model is kept, in earlier_models/."""


class UserCodeLimits(Settings):
    """Limits on tools and rewards"""

    workers: int | None = None
    """The most processes that run tools on a host."""
    reward_timeout: float | None = None
    """How long to wait for a reward function."""


class ResumeSettings(ExtensionSettings, UserCodeLimits, MovedFiles, ParallelSettings, HardwareSettings):
    """Those of a run's settings that may change when it is resumed."""


_GROUP_SIZES = "shard_size", "context_parallel", "expert_parallel"
# A stored setting that belongs with one that is given anew is forgotten.
_FORGOTTEN_WITH = {
    "model": ("revision",),
    "teacher": ("teacher_revision",),
    "epochs": ("steps",),
    "device": ("devices", "offload"),
    "nproc": ("devices", *_GROUP_SIZES),
    "devices": ("nproc", *_GROUP_SIZES),
    "parallel": ("offload", *_GROUP_SIZES),
    "context_parallel": ("parallel",),
    "expert_parallel": ("parallel", "shard_size"),
}


def _read_resumed_settings(
    kind: type[TrainSettings], run: Run, given: Mapping[str, Any], has_ranks: bool
) -> TrainSettings:
    """A run's own settings, with the hardware and the paths that are `given`. `has_ranks` is true under torchrun."""
    fixed = [name for name in given if name in kind.model_fields.keys() - ResumeSettings.model_fields]
    # Only a function can take the place of a function.
    named = given.keys() & {"loss", "optimizer"}
    fixed += [name for name in named if not all(":" in str(each.get(name)) for each in (given, run.config))]
    if fixed:
        raise RefusedError(
            f"{flag(fixed[0])} cannot change when a run is resumed. Start a new run from its config.yaml."
        )
    refuse_unknown(ResumeSettings.model_fields, given, "")
    given = {name: value for name, value in given.items() if name != "epochs" or value is not None}
    base = given.pop("base", None)
    stored = stored_settings(run, base and os.fspath(base))
    forgotten = _forgotten(stored, given, has_ranks)
    kept = {name: value for name, value in stored.items() if name not in forgotten}
    return read_settings(kind, {**kept, **given, "out": run.path})


def _forgotten(stored: Mapping[str, Any], given: Mapping[str, Any], has_ranks: bool) -> set[str]:
    def ranks(settings: Mapping[str, Any]) -> tuple[str, str]:
        return str(settings.get("nproc")), str(settings.get("nodes", 1))

    forgotten = set[str]().union(*(_FORGOTTEN_WITH.get(name, ()) for name in given.keys() - {"nproc"}))
    if "nproc" in given:
        # A scheduler's script repeats it at every start.
        forgotten.update(["devices"] if ranks(given) == ranks(stored) else _FORGOTTEN_WITH["nproc"])
    scorers: list[Any] = [as_list({**stored, **given}.get(name)) or () for name in REWARD_SETTINGS]
    if not any(rubric_file(str(name)) for names in scorers for name in names):
        forgotten.update(JudgeSettings.model_fields)
    if has_ranks:
        forgotten |= {"nproc", "devices"}
    elif not (stored.get("nproc") or stored.get("devices") or ranks(given) == ranks(stored) != ranks({})):
        forgotten.update(_GROUP_SIZES)  # They were for the ranks of another launcher.
    # The hosts of a job differ from one start to the next.
    return forgotten | {"nodes", "node_rank", "rendezvous"}


@forgiving("stdout", "stderr")
def resume_run(folder: Path, given: Mapping[str, Any]) -> Run:
    run = open_run(folder.absolute())
    method = run.info["method"]
    settings = _read_resumed_settings(find_method(method).settings, run, given, is_launched_outside())
    refuse_incompatible(method, settings)
    if is_first_rank(settings):
        refuse_if_live(run.path)
    info = run.info
    is_longer = given.get("epochs") is not None and _is_made_longer(run, settings)
    if info["status"] == "finished" and not is_longer:
        say("The run has already finished. To train it on, give --epochs with more than it has had.")
        return run
    if has_its_model(run) and not is_longer:
        if is_first_rank(settings):
            complete(run)
        return run
    return launch_training(method, settings, resumption_of(info, list(given)))


def _is_made_longer(run: Run, settings: TrainSettings) -> bool:
    info = run.info
    schedule = Schedule(settings, info["data"]["examples"])
    is_finished = info["status"] == "finished"
    if schedule.steps == info["steps"] and not is_finished:
        return False
    if not run.model_path.is_dir():
        raise RefusedError("--epochs trains a finished run on. Resume this one without it first.")
    # With --patience, these may be fewer than were planned.
    taken = max((line["step"] for line in run.metrics), default=0)
    if schedule.steps < taken:
        had = taken / schedule.steps_per_epoch
        raise RefusedError(f"--epochs counts all epochs, and the run already has {had:.3g}. Give more.")
    return schedule.steps > taken or not is_finished
