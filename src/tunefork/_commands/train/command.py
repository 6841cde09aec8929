"""From settings to ranks that train. torch loads only once the data is read."""

from pathlib import Path
from typing import Any

from tunefork._commands.common.inputs import read_inputs_and_rewards
from tunefork._config import TrainSettings
from tunefork._core.heartbeat import heartbeat
from tunefork._core.streams import forgiving
from tunefork._distributed.launch import is_first_rank, launch
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import Run, choose_folder


@forgiving("stdout", "stderr")
@heartbeat()
def launch_training(method: str, settings: TrainSettings, resume: bool = False, new_reward: bool = False) -> Run:
    """Run `train_rank` in this process, or in one new process for each rank."""
    given = {**settings.model_dump(mode="json", exclude_unset=True), "overwrite": settings.overwrite}
    request = {"method": method, "settings": given, "resume": resume, "new_reward": new_reward}
    return Run(launch(train_rank, request, settings, settings.device))


@forgiving("stdout", "stderr")
@heartbeat()
def train_rank(request: dict[str, Any]) -> Path:
    """Gives the run's folder."""
    method = request["method"]
    settings = METHODS[method].settings.model_validate(request["settings"])
    if is_first_rank() and not request["resume"]:
        choose_folder(settings)  # Refuses a taken folder before anything slow.
    inputs, rewards = read_inputs_and_rewards(settings, METHODS[method].takes_under(settings))

    from tunefork._commands.train.run import train

    return train(method, settings, inputs, rewards, request["resume"], request["new_reward"]).path
