"""What `eval` is to measure, worked out from the data and the model before any weights load."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from tunefork._config import TrainSettings
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._data import Dataset
from tunefork._data.problems import BadRow
from tunefork._data.schema.records import Conversation, Pair
from tunefork._data.sources import DataSource, lacks_reply
from tunefork._data.splitting import are_among, split_by_trained
from tunefork._data.tokenising import refusal_of
from tunefork._evaluation.settings import EvalSettings
from tunefork._generation.settings import RolloutSettings
from tunefork._job.job import Job, open_job
from tunefork._job.prompt_format import reply_limit
from tunefork._job.stored import Training, trained_records, training_of
from tunefork._job.tokenised import TokenisedJob, tokenise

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
    # The records that the figures are of. They are new to the model, unless it has trained on all the data.
    data: Dataset
    # The others, which are measured apart.
    trained_on: Dataset | None
    trained_count: int | None


def read_task(asked: EvalSettings) -> EvalTask:
    training = training_of(asked.model, asked.base)
    kind, job = _read_job(asked, training)
    trained = trained_records(asked.model)
    data, trained_on = split_by_trained(job.data, trained)
    is_all_trained = not trained_on and any(each.any() for each in are_among(data, trained))
    count = trained_on.counts.kept if trained_on else data.counts.kept * is_all_trained
    is_unknown = job.source.record and not len(trained)  # An export, or a run that did not store its records.
    return EvalTask(kind, job, training, data, trained_on, None if is_unknown else count)


def _read_job(asked: EvalSettings, training: Training | None) -> tuple[Kind, TokenisedJob[TrainSettings]]:
    given = _inherited(asked, training) | asked.model_dump(
        exclude_unset=True, exclude_none=True, exclude={"checkpoint"}
    )
    if metrics := given.pop("metric", None):
        given |= {"reward": metrics, "group_size": asked.group_size, "temperature": asked.temperature}
        sampling: TrainSettings = read_settings(_SamplingSettings, given)
        opened: Job[TrainSettings] = open_job(sampling, "prompts", option="--metric")
        opened.refuse_reward_model("Give it as --metric instead.")
        # A prompt needs room for one token only. Its reply is cut off where the model's context ends.
        job = tokenise(opened, "prompts", new_tokens=1)
        job.check_rewards()
        job.check_tools()
        limit = asked.max_new_tokens or reply_limit(opened.prompt_format, int(job.data.column("longest_reply").max()))
        limit = min(limit, job.source.context_length or limit)
        return "rewards", replace(job, settings=job.settings.model_copy(update={"max_new_tokens": limit}))

    settings = read_settings(TrainSettings, {name: given[name] for name in given.keys() & TrainSettings.model_fields})
    opened = open_job(settings, None)
    kinds = {source.name: _kind_of(source, settings) for source in opened.data_sources}
    if len(set(kinds.values())) > 1:
        holdings = ", and ".join(f"{name} holds {_HOLDS[kind]}" for name, kind in kinds.items())
        raise RefusedError(f"{holdings}. Evaluate one kind at a time.")
    kind = kinds[settings.data[0]]
    if not opened.source.is_reward_model:
        return kind, tokenise(opened, None)
    if kind != "pairs":
        raise RefusedError(
            f"{asked.model} is a reward model, which is evaluated on pairs, and the data holds {_HOLDS[kind]}. "
            "Give pairs, or name their columns with --columns chosen=NAME,rejected=NAME."
        )
    return "scores", tokenise(opened, "whole_pairs")


def _inherited(asked: EvalSettings, training: Training | None) -> dict[str, Any]:
    """A run's loss is on records that are cut as in training. Its own files' bad rows are skipped if they were then."""
    if training is None:
        return {}
    trained = training.settings
    names = [] if asked.max_length or asked.window or asked.metric else ["max_length", "window"]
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
