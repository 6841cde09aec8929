"""What each rank of a training job runs. Its request and its result are JSON, so that they can cross processes."""

from dataclasses import replace
from typing import Any

from tunefork._config import TrainSettings
from tunefork._data.scoring import ScoringEncoder
from tunefork._errors import RefusedError
from tunefork._jobs.inputs import Inputs, read_inputs
from tunefork._launch import is_first_rank
from tunefork._methods import METHODS
from tunefork._methods.reinforcement import RolloutSettings
from tunefork._rewards import Rewards, open_rewards
from tunefork._run_folder import choose_folder


def train_rank(request: dict[str, Any]) -> str:
    """Gives the run's folder."""
    method = request["method"]
    settings = METHODS[method].settings.model_validate(request["settings"])
    if is_first_rank() and not request["resume"]:
        choose_folder(settings)  # Refuses a taken folder before anything slow.
    inputs, rewards = read_request(method, settings)

    from tunefork._jobs.train import train

    return str(train(method, settings, inputs, rewards, request["resume"], request["new_reward"]).path)


def read_request(method: str, settings: TrainSettings) -> tuple[Inputs, Rewards | None]:
    """All that can be read, and refused, before any weights load."""
    rewards = open_rewards(settings.reward, settings.reward_weights) if isinstance(settings, RolloutSettings) else None
    inputs = read_inputs(settings, METHODS[method].takes, settings.new_tokens)
    if inputs.source.is_reward_model and METHODS[method].takes != "whole_pairs":
        raise RefusedError(f"{settings.model} is a reward model, which writes no text. Give it as --reward instead.")
    if rewards:
        from tunefork._jobs.reward_models import open_reward_model

        models = {name: open_reward_model(name, settings.trust_remote_code) for name in rewards.models}
        for data in filter(None, (inputs.dataset, inputs.eval_dataset)):
            questions = [example.question for example in data if example.question]
            rewards.check(questions)
            for model in models.values():
                ScoringEncoder(model.tokenizer, model.stop_ids).check(questions)
        inputs = replace(inputs, reward_models=models)
    return inputs, rewards
