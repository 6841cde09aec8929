"""`resume`: go on from a run's last whole checkpoint, on the same hardware or on other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunefork._commands.train.command import launch_training
from tunefork._config import HardwareSettings, Settings, TrainSettings, flag
from tunefork._config.reading import read_settings, read_yaml, refuse_unknown
from tunefork._config.settings import ParallelSettings
from tunefork._config.types import AbsolutePath, ModelName, Sources
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say
from tunefork._distributed.launch import is_first_rank, is_launched_outside
from tunefork._objectives.methods import find_method, refuse_incompatible
from tunefork._runs.folder import CONFIG, Run, open_run, refuse_if_live


class MovedFiles(Settings):
    """Files that have moved; their contents must be the same"""

    model: ModelName | None = None
    """Where the base model now is."""
    data: Sources | None = None
    """Where the data now is."""
    eval_data: Sources | None = None
    """Where the held-out data now is."""
    chat_template: AbsolutePath | None = None
    """Where the chat template now is."""
    reward: list[str] | None = None
    """Where the rewards now are, or mended ones."""


class ResumeSettings(MovedFiles, ParallelSettings, HardwareSettings):
    """Those of a run's settings that may change when it is resumed."""


# A stored setting that belongs with one that is given anew is forgotten.
_FORGOTTEN_WITH = {
    "device": ("devices", "offload"),
    "nproc": ("devices", "shard_size"),
    "devices": ("nproc", "shard_size"),
    "parallel": ("shard_size", "offload"),
}


def _read_resumed_settings(
    kind: type[TrainSettings], config: Path, given: Mapping[str, Any], has_ranks: bool
) -> TrainSettings:
    """A run's own settings, with the hardware and the paths that are `given`. It `has_ranks` under torchrun."""
    if fixed := [name for name in given if name in kind.model_fields.keys() - ResumeSettings.model_fields]:
        raise RefusedError(
            f"{flag(fixed[0])} cannot change when a run is resumed. Start a new run from its config.yaml."
        )
    refuse_unknown(ResumeSettings.model_fields, given, "")
    # Where the hosts meet is never the same twice.
    forgotten = {"nodes", "node_rank", "rendezvous"}.union(*(_FORGOTTEN_WITH.get(name, ()) for name in given))
    forgotten |= {"nproc", "devices"} if has_ranks else set()
    stored = {name: value for name, value in read_yaml(config).items() if name not in forgotten}
    return read_settings(kind, {**stored, **given, "out": config.parent})


def resume_run(folder: Path, given: Mapping[str, Any]) -> Run:
    run = open_run(folder.absolute())
    method = run.info["method"]
    settings = _read_resumed_settings(find_method(method).settings, run.path / CONFIG, given, is_launched_outside())
    refuse_incompatible(method, settings)
    if is_first_rank(settings):
        refuse_if_live(run.path)
    if run.info["status"] == "finished":
        say("The run has already finished.")
        return run
    return launch_training(method, settings, resume=True, new_reward="reward" in given)
