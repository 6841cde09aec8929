"""What `eval` is to measure, worked out from the data and the model before any weights load."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from tunefork._commands.common.inputs import Inputs, read_inputs, read_inputs_and_rewards
from tunefork._commands.common.origin import Training, training_of
from tunefork._commands.common.readings import inherit_reading, open_sources
from tunefork._commands.eval.settings import EvalSettings
from tunefork._config import TrainSettings
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.schema.records import Conversation, Pair
from tunefork._data.sources import DataSource
from tunefork._data.suitability import lacks_reply
from tunefork._data.tokenising import refusal_of
from tunefork._generation.rewards import RewardSet
from tunefork._generation.settings import RolloutSettings
from tunefork._generation.tools.toolbox import open_toolbox, schemas_of

Kind = Literal["replies", "pairs", "labels", "scores", "rewards"]
_HOLDS = {"replies": "replies or text", "pairs": "pairs", "labels": "labelled replies"}


class _SamplingSettings(RolloutSettings):
    # Unlike training, an evaluation can take the likeliest token.
    temperature: float = Field(ge=0)


@dataclass(frozen=True)
class EvalPlan:
    kind: Kind
    # Those of a run that would read and sample in the same way.
    settings: TrainSettings
    inputs: Inputs
    training: Training | None
    rewards: RewardSet | None = None


def plan_evaluation(asked: EvalSettings) -> EvalPlan:
    training = training_of(asked.model, asked.base)
    asked = inherit_reading(asked, "prompts" if asked.reward else None)
    given = _inherited(asked, training) | asked.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"checkpoint"}
    )
    if asked.reward:
        sampling = read_settings(
            _SamplingSettings, given | {"group_size": asked.group_size, "temperature": asked.temperature}
        )
        inputs, rewards = read_inputs_and_rewards(sampling, "prompts")
        return EvalPlan("rewards", sampling, inputs, training, rewards)

    settings = read_settings(TrainSettings, {name: given[name] for name in given.keys() & TrainSettings.model_fields})
    kinds = {source.name: _kind_of(source, settings) for source in open_sources(settings, None)}
    if len(set(kinds.values())) > 1:
        holdings = ", and ".join(f"{name} holds {_HOLDS[kind]}" for name, kind in kinds.items())
        raise RefusedError(f"{holdings}. Evaluate one kind at a time.")
    kind = kinds[settings.data[0]]

    from tunefork._models.source import open_model_source

    tools = schemas_of(open_toolbox(settings))
    if not open_model_source(settings).is_reward_model:
        return EvalPlan(kind, settings, read_inputs(settings, None, tools=tools), training)
    if kind != "pairs":
        raise RefusedError(
            f"{asked.model} is a reward model, which is evaluated on pairs, and the data holds {_HOLDS[kind]}. "
            "Give pairs, or name their columns with --columns chosen=NAME,rejected=NAME."
        )
    return EvalPlan("scores", settings, read_inputs(settings, "whole_pairs", tools=tools), training)


def _inherited(asked: EvalSettings, training: Training | None) -> dict[str, Any]:
    """A run's records are cut as in its training, and its own files' bad rows are skipped if they were then."""
    if training is None:
        return {}
    trained = training.settings
    names = [] if asked.max_length or asked.window else ["max_length", "window"]
    if set(asked.data) <= {*trained.data, *(trained.eval_data or ())}:
        names += ["skip_bad_rows"]
    return {name: getattr(trained, name) for name in names}


def _kind_of(source: DataSource, settings: TrainSettings) -> Kind:
    """A source's records are all of one kind, so the first one tells."""
    is_unanswered = False
    for record in source.records():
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
            f"{source.name} has prompts and no replies. Add --metric (or --reward) to score generated ones, "
            "or if a column holds the replies, name it with --columns completion=NAME."
        )
    raise RefusedError(f"No row of {source.name} can be used. Leave out --skip-bad-rows to see why.")
