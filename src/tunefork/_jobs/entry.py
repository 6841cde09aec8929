"""What each rank of a training job runs. Its request and its result are JSON, so that they can cross processes."""

from typing import Any

from tunefork._config import TrainSettings
from tunefork._jobs.inputs import read_inputs
from tunefork._launch import is_first_rank
from tunefork._run_folder import choose_folder


def train_rank(request: dict[str, Any]) -> str:
    """Gives the run's folder."""
    settings = TrainSettings.model_validate(request["settings"])
    if is_first_rank() and not request["resume"]:
        choose_folder(settings)  # Refuses a taken folder before anything slow.
    inputs = read_inputs(settings)

    from tunefork._jobs.train import train
    from tunefork._objectives import OBJECTIVES

    return str(train(request["method"], OBJECTIVES[request["method"]](), settings, inputs, request["resume"]).path)
