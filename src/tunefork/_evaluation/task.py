"""What `eval` is to measure, worked out from the data and the model before any weights load."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from tunefork._config import TrainSettings
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.schema.records import Conversation, Pair
from tunefork._data.sources import DataSource, lacks_reply
from tunefork._data.tokenising import refusal_of
from tunefork._evaluation.settings import EvalSettings
from tunefork._generation.settings import RolloutSettings
from tunefork._job.job import open_job
from tunefork._job.stored import Training, training_of
from tunefork._job.tokenised import TokenisedJob, tokenise, tokenise_for_training

Kind = Literal["replies", "pairs", "labels", "scores", "rewards"]
_HOLDS = {"replies": "replies or text", "pairs": "pairs", "labels": "labelled replies"}


class _SamplingSettings(RolloutSettings):
    # Unlike training, an evaluation can take the likeliest token.
    temperature: float = Field(ge=0)


@dataclass(frozen=True)
class EvalTask:
    kind: Kind
    # Its settings are those of a run that would read and sample in the same way.
    job: TokenisedJob[TrainSettings]
    training: Training | None


def read_task(asked: EvalSettings) -> EvalTask:
    training = training_of(asked.model, asked.base)
    given = _inherited(asked, training) | asked.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"checkpoint"}
    )
    if metrics := given.pop("metric", None):
        given |= {"reward": metrics, "group_size": asked.group_size, "temperature": asked.temperature}
        sampling: TrainSettings = read_settings(_SamplingSettings, given)
        opened = open_job(sampling, "prompts", option="--metric")
        opened.refuse_reward_model("Give it as --metric instead.")
        return EvalTask("rewards", tokenise_for_training(opened, "prompts"), training)

    settings = read_settings(TrainSettings, {name: given[name] for name in given.keys() & TrainSettings.model_fields})
    job = open_job(settings, None)
    kinds = {source.name: _kind_of(source, settings) for source in job.data_sources}
    if len(set(kinds.values())) > 1:
        holdings = ", and ".join(f"{name} holds {_HOLDS[kind]}" for name, kind in kinds.items())
        raise RefusedError(f"{holdings}. Evaluate one kind at a time.")
    kind = kinds[settings.data[0]]
    if not job.source.is_reward_model:
        return EvalTask(kind, tokenise(job, None), training)
    if kind != "pairs":
        raise RefusedError(
            f"{asked.model} is a reward model, which is evaluated on pairs, and the data holds {_HOLDS[kind]}. "
            "Give pairs, or name their columns with --columns chosen=NAME,rejected=NAME."
        )
    return EvalTask("scores", tokenise(job, "whole_pairs"), training)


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
            f"{source.name} has prompts and no replies. Add --metric to score generated ones, "
            "or if a column holds the replies, name it with --columns completion=NAME."
        )
    raise RefusedError(f"No row of {source.name} can be used. Leave out --skip-bad-rows to see why.")
