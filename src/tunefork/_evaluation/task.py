"""What `eval` is to measure, worked out from the data and the model before any weights load."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import Field

from tunefork._config import ModelSettings, Settings, TrainSettings
from tunefork._config.inference import CheckpointSettings, InferenceSettings
from tunefork._config.reading import read_settings
from tunefork._config.settings import PER_SOURCE_SETTINGS, PromptSettings
from tunefork._core.errors import RefusedError
from tunefork._core.heads import Head
from tunefork._core.sequences import TEXT_TAKES, Question
from tunefork._core.terminal import warn
from tunefork._data import Dataset, Tokeniser, load_sources
from tunefork._data.account import counted
from tunefork._data.problems import BadRow, refusal_of
from tunefork._data.schema.records import Conversation, Pair
from tunefork._data.sources import DataSource, lacks_reply
from tunefork._data.splitting import are_among, split_by_trained
from tunefork._data.templates.responses import comparable_text, parse_response
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._evaluation.choices import room_for
from tunefork._evaluation.held_out import HeldOut, rows_of, with_rows
from tunefork._evaluation.settings import EvalSettings
from tunefork._generation.rewards import open_rewards
from tunefork._generation.settings import RolloutSettings
from tunefork._job.heads import options_for
from tunefork._job.job import Job, open_job
from tunefork._job.prompt_format import PromptFormat, reply_limit
from tunefork._job.stored import Training, trained_records, training_of
from tunefork._job.tokenised import TokenisedJob, tokenise
from tunefork._models.head_files import saved_head
from tunefork._models.location import locate_model

Kind = Literal[
    "replies",
    "pairs",
    "labels",
    "scores",
    "rewards",
    "choices",
    "classes",
    "label_sets",
    "numbers",
    "retrieval",
    "reranking",
]
_KINDS: dict[str, Kind] = {
    "label": "classes",
    "labels": "label_sets",
    "number": "numbers",
    "vector": "retrieval",
    "relevance": "reranking",
}
# These say where the first model is, or how that one is built.
_OF_ONE_MODEL = {"revision", "base", "tokenizer", "chat_template", "context_length"}
_HOLDS = {"replies": "replies or text", "pairs": "pairs", "labels": "labelled replies"}


class _SamplingSettings(RolloutSettings):
    # Unlike training, an evaluation can take the likeliest token.
    temperature: float = Field(ge=0)


class _ModelOnly(InferenceSettings, PromptSettings):
    """For benchmarks, which bring their own records."""


@dataclass(frozen=True)
class Records:
    kind: Kind
    # Its settings are those of a run that would read and sample in the same way.
    job: TokenisedJob[TrainSettings]
    # The records that the figures are of. They are new to the model, unless it has trained on all the data.
    data: Dataset
    # The others, which are measured apart.
    trained_on: Dataset | None
    trained_count: int | None
    choices: list[str] | None

    def as_read_by(self, head: Head) -> Self:
        """The same records, after the prompts of another embedding model."""
        job = self.job
        tokeniser = Tokeniser(job.source.tokenizer, job.source.stop_ids, options_for(head, job.settings))
        every = load_sources(job.data_sources, tokeniser)
        trained_on = with_rows(every, rows_of(self.trained_on)) if self.trained_on else None
        return replace(self, data=with_rows(every, rows_of(self.data)), trained_on=trained_on)


@dataclass(frozen=True)
class EvalTask:
    """Of one model."""

    name: str
    job: Job[Any]
    training: Training | None
    # None where there are only benchmarks.
    records: Records | None


def read_task(name: str, asked: EvalSettings, held_out: HeldOut | None) -> EvalTask:
    training = training_of(asked.model, asked.base)
    if not asked.data:
        given = asked.model_dump(include={*_ModelOnly.model_fields}, exclude_unset=True)
        return EvalTask(name, open_job(read_settings(_ModelOnly, given), None), training, None)
    kind, job = _read_job(asked, _given(asked, training))
    data = held_out.among(job.data, job) if held_out else job.data
    records = _records(asked, kind, job, data)
    if held_out and held_out.training.settings.eval_share:
        records = replace(records, trained_count=records.trained_count or 0)
    return EvalTask(name, job, training, records)


def read_other_task(name: str, other: CheckpointSettings, asked: EvalSettings, first: EvalTask) -> EvalTask:
    """For a model of --against, on the records of the `first`.

    A model that tunefork has trained is prompted as it was then. Any other is prompted as the `first` is.
    """
    training = training_of(other.model)
    if not (records := first.records):
        given = other.model_dump(include={"model", "trust_remote_code"})
        return EvalTask(name, open_job(read_settings(_ModelOnly, given), None), training, None)
    own = records.job.settings
    asked = asked.model_copy(update={"data": own.data})
    given = {key: value for key, value in _given(asked, first.training).items() if key not in _OF_ONE_MODEL}
    given |= {"model": other.model} | ({"max_new_tokens": own.new_tokens} if own.new_tokens else {})
    prompt_format = None
    if "prompt_format" not in locate_model(other).record:
        prompt_format = PromptFormat.saved_with(first.job.source)
        given |= own.model_dump(include={*PER_SOURCE_SETTINGS, "system", "template_args"}, exclude_none=True)
    kind, job = _read_job(asked, given, prompt_format)
    if kind != records.kind:
        raise RefusedError(f"{first.name} and {name} are models of different kinds, and cannot be compared.")
    data = with_rows(job.data, wanted := rows_of(records.data))
    if not len(data):
        raise RefusedError(f"{name} can use none of the records that {first.name} is evaluated on.")
    if lost := len(wanted) - data.counts.kept:
        warn(f"{name} cannot use {lost:,} of the {counted(len(wanted))}, and is compared on the others.")
    return EvalTask(name, job, training, _records(asked.model_copy(update={"model": other.model}), kind, job, data))


def _records(asked: EvalSettings, kind: Kind, job: TokenisedJob[TrainSettings], data: Dataset) -> Records:
    if asked.choices:
        _refuse_other_answers(data, asked.choices)
    trained = trained_records(asked.model)
    data, trained_on = split_by_trained(data, trained)
    is_all_trained = not trained_on and any(each.any() for each in are_among(data, trained))
    count = trained_on.counts.kept if trained_on else data.counts.kept * is_all_trained
    is_unknown = job.source.record and not len(trained)  # An export, or a run that did not store its records.
    choices = job.source.head.labels if job.source.head and kind == "classes" else asked.choices
    return Records(kind, job, data, trained_on, None if is_unknown else count, choices)


def answer_of(question: Question) -> str:
    return comparable_text(parse_response(question.answer or "").final)


def _refuse_other_answers(data: Dataset, choices: list[str]) -> None:
    questions = [each.question for each in data if each.question and not each.question.is_earlier_turn]
    if others := [each for each in questions if answer_of(each) not in choices]:
        first = (
            f"{others[0].place} has {answer_of(others[0])!r:.60}" if others[0].answer else f"{others[0].place} has none"
        )
        raise RefusedError(
            f"The answers of {len(others):,} of {counted(len(questions))} are not among the --choices: {first}. "
            "Spell the choices as the answers are, and name the answers' column with --columns completion=NAME."
        )


def _given(asked: EvalSettings, training: Training | None) -> dict[str, Any]:
    own = {"checkpoint", "against", "report", "choices", *BenchmarkSettings.model_fields}
    return _inherited(asked, training) | asked.model_dump(exclude_unset=True, exclude_none=True, exclude=own)


def _read_job(
    asked: EvalSettings, given: dict[str, Any], prompt_format: PromptFormat | None = None
) -> tuple[Kind, TokenisedJob[TrainSettings]]:
    head = saved_head(location := locate_model(read_settings(ModelSettings, _of(ModelSettings, given))))
    if head and head.takes in TEXT_TAKES:
        if asked.metric or asked.choices:
            raise RefusedError(
                f"{given['model']} is {head.name}, which has metrics of its own. Leave out --metric and --choices."
            )
        opened = open_job(read_settings(TrainSettings, _of(TrainSettings, given)), head.takes, location=location)
        return _KINDS[head.kind], tokenise(opened, head.takes)
    if (metrics := given.pop("metric", None)) or asked.choices:
        # With choices and no metric, `exact` has the answers read, and is the accuracy.
        given |= {"reward": metrics or "exact", "group_size": asked.group_size, "temperature": asked.temperature}
        sampling: TrainSettings = read_settings(_SamplingSettings, given)
        opened = open_job(sampling, "prompts", prompt_format, option="--metric", location=location)
        opened.refuse_reward_model("Give it as --metric instead.")
        if asked.choices:
            job = tokenise(opened, "prompts", room_for(asked.choices, opened.source.tokenizer))
            job = job if metrics else replace(job, rewards=open_rewards([]))
            job.check_rewards()
            return "choices", job
        # A prompt needs room for one token only. Its reply is cut off where the model's context ends.
        job = tokenise(opened, "prompts", new_tokens=1)
        job.check_rewards()
        job.check_tools()
        longest = int(job.data.column("longest_reply").max())
        limit = given.get("max_new_tokens") or reply_limit(opened.prompt_format, longest)
        limit = min(limit, job.source.context_length or limit)
        return "rewards", replace(job, settings=job.settings.model_copy(update={"max_new_tokens": limit}))

    settings = read_settings(TrainSettings, _of(TrainSettings, given))
    opened = open_job(settings, None, prompt_format, location=location)
    kinds = {source.name: _kind_of(source, settings) for source in opened.data_sources}
    if len(set(kinds.values())) > 1:
        holdings = ", and ".join(f"{name} holds {_HOLDS[kind]}" for name, kind in kinds.items())
        raise RefusedError(f"{holdings}. Evaluate one kind at a time.")
    kind = kinds[settings.data[0]]
    if not opened.source.is_reward_model:
        return kind, tokenise(opened, None)
    if kind != "pairs":
        raise RefusedError(
            f"{settings.model} is a reward model, which is evaluated on pairs, and the data holds {_HOLDS[kind]}. "
            "Give pairs, or name their columns with --columns chosen=NAME,rejected=NAME."
        )
    return "scores", tokenise(opened, "whole_pairs")


def _of(kind: type[Settings], given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in kind.model_fields}


def _inherited(asked: EvalSettings, training: Training | None) -> dict[str, Any]:
    """A run's loss is on records that are cut as in training. Its own files' bad rows are skipped if they were then."""
    if training is None:
        return {}
    trained = training.settings
    names = [] if asked.max_length or asked.window or asked.metric or asked.choices else ["max_length", "window"]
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
