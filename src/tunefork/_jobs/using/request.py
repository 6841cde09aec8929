"""What `eval` is to measure, worked out from the data and the model before any weights load."""

from dataclasses import dataclass
from typing import Any, Literal

from tunefork._config import TrainSettings
from tunefork._config_reading import read_settings
from tunefork._data.problems import BadRow
from tunefork._data.records import Conversation, Pair
from tunefork._data.sources import Source, open_source
from tunefork._data.suitability import lacks_reply
from tunefork._data.tokenising import refusal_of
from tunefork._errors import RefusedError
from tunefork._jobs.entry import read_request
from tunefork._jobs.inputs import Inputs, read_inputs
from tunefork._jobs.using.origin import Training, training_of
from tunefork._jobs.using.settings import EvalSettings
from tunefork._methods.reinforcement import PpoSettings
from tunefork._rewards import Rewards

Kind = Literal["replies", "pairs", "labels", "scores", "rewards"]
_HOLDS = {"replies": "replies or text", "pairs": "pairs", "labels": "labelled replies"}


@dataclass(frozen=True)
class EvalRequest:
    kind: Kind
    # Those of a run that would read and sample in the same way.
    settings: TrainSettings
    inputs: Inputs
    training: Training | None
    rewards: Rewards | None = None


def read_eval_request(asked: EvalSettings) -> EvalRequest:
    training = training_of(asked.model)
    given = _inherited(asked, training) | asked.model_dump(exclude_unset=True, exclude_none=True)
    if asked.reward:
        given = {name: value for name, value in given.items() if name != "temperature"}
        # PPO takes any group size. No method trains at temperature 0, so that one goes past the check.
        sampling = read_settings(PpoSettings, given).model_copy(update={"temperature": asked.temperature})
        inputs, rewards = read_request("ppo", sampling)
        return EvalRequest("rewards", sampling, inputs, training, rewards)

    settings = read_settings(TrainSettings, {name: given[name] for name in given.keys() & TrainSettings.model_fields})
    kinds = {name: _kind_of(open_source(name), settings) for name in settings.data}
    if len(set(kinds.values())) > 1:
        holdings = ", and ".join(f"{name} holds {_HOLDS[kind]}" for name, kind in kinds.items())
        raise RefusedError(f"{holdings}. Evaluate one kind at a time.")
    kind = kinds[settings.data[0]]

    from tunefork._models.source import open_source as open_model

    if not open_model(settings).is_reward_model:
        return EvalRequest(kind, settings, read_inputs(settings, None), training)
    if kind != "pairs":
        raise RefusedError(
            f"{asked.model} is a reward model, which is evaluated on pairs, and the data holds {_HOLDS[kind]}. "
            "Give pairs, or name their columns with --columns chosen=NAME,rejected=NAME."
        )
    return EvalRequest("scores", settings, read_inputs(settings, "whole_pairs"), training)


def _inherited(asked: EvalSettings, training: Training | None) -> dict[str, Any]:
    """A run's records are cut as in its training, and its own files are read as they were then."""
    if training is None:
        return {}
    trained = training.settings
    names = [] if asked.max_length or asked.window else ["max_length", "window"]
    if set(asked.data) <= {*trained.data, *(trained.eval_data or ())}:
        names += ["columns", "skip_bad_rows"]
    return {name: getattr(trained, name) for name in names}


def _kind_of(source: Source, settings: TrainSettings) -> Kind:
    """A source's records are all of one kind, so the first one tells."""
    is_unanswered = False
    for record in source.records(settings.columns):
        if isinstance(record, BadRow):
            if not settings.skip_bad_rows:
                raise refusal_of(record)
        elif lacks_reply(record):
            is_unanswered = True
        elif isinstance(record, Pair):
            return "pairs"
        else:
            return "labels" if isinstance(record, Conversation) and record.label is not None else "replies"
    if is_unanswered:
        raise RefusedError(
            f"{source.name} has prompts and no replies. Add --reward to score generated ones, "
            "or if a column holds the replies, name it with --columns completion=NAME."
        )
    raise RefusedError(f"No row of {source.name} can be used. Leave out --skip-bad-rows to see why.")
