"""`predict` on one rank. The data is streamed twice: once to refuse what is wrong with it, and once to answer it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from tunefork._config import flag
from tunefork._config.inference import ReplySettings
from tunefork._core.errors import RefusedError
from tunefork._core.files import sole_writer
from tunefork._core.heads import Head
from tunefork._core.sequences import TEXT_TAKES, without_images
from tunefork._core.streams import forgiving
from tunefork._core.terminal import say, warn
from tunefork._data import Options
from tunefork._data.account import counted
from tunefork._data.schema.texts import Texts
from tunefork._data.templates.turns import TurnWriter
from tunefork._distributed.launch import is_first_rank
from tunefork._evaluation.choices import room_for
from tunefork._evaluation.endpoint_replies import EndpointReplies, open_served_job, scoring_models
from tunefork._evaluation.keeping import Keeper
from tunefork._evaluation.kept_file import KeptRecords
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._evaluation.prediction_file import Predictions
from tunefork._evaluation.prompt_rows import Answering, MessageReader, PromptReader, RowSource
from tunefork._generation.endpoint import Endpoint
from tunefork._job.heads import options_for
from tunefork._job.inputs import Input, Inputs
from tunefork._job.job import Job, open_job
from tunefork._job.prompt_format import reply_limit
from tunefork._models.head_files import saved_head
from tunefork._models.location import ModelLocation, locate_model
from tunefork._training.progress import RecordProgress

if TYPE_CHECKING:
    from tunefork._job.hardware import Hardware

_RECORDS_CHECKED_AT_ONCE = 256
_PROBE_TOKENS = 320


@dataclass
class _Survey:
    records: int = 0
    unanswerable: int = 0
    longest_answer: int = 0
    # Real tokens, for the start-up checks.
    text: list[int] = field(default_factory=list)
    # A digest of them all.
    images: Any = field(default_factory=hashlib.sha256)


@forgiving("stderr")
def predict_rank(request: dict[str, Any]) -> dict[str, Any]:
    asked = PredictSettings.model_validate(request)
    head = saved_head(location := locate_model(asked))
    if asked.hard_negatives and not (head and head.kind == "vector"):
        raise RefusedError(f"--hard-negatives needs an embedding model, and {asked.model} is none.")
    if head and head.takes in TEXT_TAKES:
        return _predict_by_head(asked, head, location)
    job = open_job(asked, "prompts", option="--metric", location=location)
    # Late, since a server's replies need no torch.
    from tunefork._evaluation.sampled_replies import ChosenReplies, SampledReplies
    from tunefork._job.tokenised import longest_prompt

    settings, model = job.settings, job.source
    job.refuse_reward_model("Give it as --metric instead.")
    room = room_for(settings.choices, model.tokenizer) if settings.choices else 1
    options = _options(job, longest_prompt(settings.max_length, model.context_length, room))
    reader = PromptReader(job.data_sources, model, options)
    out = _output(job, reader.form.writer)
    survey = _survey(job, reader)
    job.check_tools()
    images = Input(setting="data", kind="images", location=settings.data[0], digest=survey.images.hexdigest())

    def load(hardware: "Hardware", text: np.ndarray) -> Answering:
        if settings.choices:
            return ChosenReplies(job, hardware, text)
        return SampledReplies(job, hardware, text, _reply_limit(job, survey), reader.form.stop_ids)

    return _predict_on_ranks(job, reader, survey, out, load, [images] * model.needs_tower)


def _predict_by_head(asked: PredictSettings, head: Head, location: ModelLocation) -> dict[str, Any]:
    for name in ("metric", "choices", "samples", "top_p", "system", "tools", *ReplySettings.model_fields):
        if getattr(asked, name) != PredictSettings.model_fields[name].default:
            raise RefusedError(f"{asked.model} is {head.name}, which writes no text. Leave out {flag(name)}.")
    job = open_job(asked, head.takes, location=location)
    from tunefork._distributed.parallel import Parallel
    from tunefork._evaluation.head_outputs import TextRows, answers_by_head, hard_negatives
    from tunefork._job.building import frozen_context, load_frozen_policy

    # A published classifier does not say whether it takes pairs, so the data does.
    takes_pairs = head.takes_pairs if job.source.record and head.takes == "classes" else None
    if takes_pairs is None and head.takes == "classes":
        first = next((each for each in job.data_sources[0].texts() if isinstance(each, Texts)), None)
        head = head.model_copy(update={"takes_pairs": (takes_pairs := bool(first and first.pair))})
    limits = asked.max_length or head.max_length, job.source.context_length
    head = head.model_copy(update={"max_length": min(filter(None, limits), default=None)})
    reader = TextRows(job.data_sources, job.source.tokenizer, options_for(head, job.settings), takes_pairs)
    out = Predictions(job.settings.out, ["probabilities", "negative_scores"])

    def load(hardware: "Hardware", text: np.ndarray) -> Answering:
        policy, _ = load_frozen_policy(replace(job.source, head=head), hardware, text)
        context = frozen_context(Parallel(policy, hardware.ranks), policy, policy.device.saturating_tokens)
        if asked.hard_negatives:
            return partial(hard_negatives, asked.hard_negatives, reader, context)
        return partial(answers_by_head, head, context)

    return _predict_on_ranks(job, reader, _survey(job, reader), out, load, [])


def _predict_on_ranks(
    job: Job[PredictSettings],
    reader: RowSource,
    survey: _Survey,
    out: Predictions,
    load: Callable[["Hardware", np.ndarray], Answering],
    more_inputs: list[Input],
) -> dict[str, Any]:
    """`load` gets tokens of real data, and is spared where the file already has every answer."""
    from tunefork._distributed.ranks import world_size
    from tunefork._job.hardware import take_hardware

    with _writing(out, job, reader, survey, more_inputs):
        if out.count < survey.records or world_size() > 1:
            with take_hardware(job.settings, job.source) as hardware:
                done = hardware.ranks.broadcast_object(out.count)
                answering = load(hardware, np.array(survey.text))
                _answer(answering, reader, done, survey, out if hardware.ranks.is_first else None)
    # Only rank 0 has counted the lines, and each host returns its own first rank's result.
    return out.summary() | {"records": survey.records, "unanswered": survey.unanswerable}


@forgiving("stderr")
def predict_by_endpoint(settings: PredictSettings) -> dict[str, Any]:
    assert settings.endpoint
    endpoint = Endpoint(settings.endpoint, settings.model, settings.concurrency, settings.request_timeout)
    job = open_served_job(settings)
    reader = MessageReader(job.data_sources, _options(job, None))
    out = _output(job, None)
    survey = _survey(job, reader)
    with _writing(out, job, reader, survey, []):
        if out.count < survey.records:
            with scoring_models(job):
                answering = EndpointReplies(job, endpoint, _reply_limit(job, survey), is_continued=bool(out.count))
                _answer(answering, reader, out.count, survey, out)
    return out.summary()


def _options(job: Job[PredictSettings], max_length: int | None) -> Options:
    # Only a record's last reply is kept, so its earlier turns would be asked in vain.
    every_turn = job.scores_every_turn(job.rewards) and not (job.settings.keep or job.settings.choices)
    return Options(max_length, skip_bad_rows=job.settings.skip_bad_rows, form="prompts", every_turn=every_turn)


def _output(job: Job[PredictSettings], writer: TurnWriter | None) -> Predictions:
    settings = job.settings
    if settings.keep:
        return KeptRecords(settings.out, Keeper(settings, job.rewards, writer))
    return Predictions(settings.out, ["samples"] * (settings.samples > 1) + ["probabilities"] * bool(settings.choices))


def _reply_limit(job: Job[PredictSettings], survey: _Survey) -> int:
    return job.settings.max_new_tokens or reply_limit(job.prompt_format, survey.longest_answer)


def _survey(job: Job[PredictSettings], reader: RowSource) -> _Survey:
    survey, rows, first_problem, said = _Survey(), iter(reader), "", reader.warnings()
    while some := list(islice(rows, _RECORDS_CHECKED_AT_ONCE)):
        examples = [each for row in some for each in row.examples]
        survey.longest_answer = max(survey.longest_answer, *(row.answer_tokens for row in some))
        job.check_questions(job.rewards, [e.question for e in examples if e.question])
        survey.records += len(some)
        survey.unanswerable += sum(not row.examples for row in some)
        first_problem = first_problem or next((row.problem for row in some if row.problem), "")
        survey.text += [
            token for each in examples[:8] for token in without_images(each.sequences[0].ids)[-40:].tolist()
        ]
        survey.images.update(b"".join(b"%d" % image.id for row in some for image in row.images))
        del survey.text[_PROBE_TOKENS:]
    if survey.unanswerable == survey.records:
        raise RefusedError(f"No record can be answered. The first: {first_problem}")
    if survey.unanswerable:
        outcome = "give nothing" if job.settings.keep else "get an `error` and no prediction"
        warn(f"{counted(survey.unanswerable)} will {outcome}. The first: {first_problem}")
    for warning in reader.warnings():
        if warning not in said:
            warn(warning)
    return survey


@contextmanager
def _writing(
    out: Predictions, job: Job[PredictSettings], reader: RowSource, survey: _Survey, more_inputs: list[Input]
) -> Iterator[None]:
    with ExitStack() as stack:
        if is_first_rank():
            stack.enter_context(sole_writer(out.path))
            out.open(job, Inputs([*job.inputs().items, *more_inputs]), (row.columns for row in reader))
        if out.count:
            say(f"{out.path} already has {out.count:,} of the {counted(survey.records)}.")
        yield
        out.finish()
    out.report()


def _answer(answering: Answering, reader: RowSource, done: int, survey: _Survey, out: Predictions | None) -> None:
    with RecordProgress(done, survey.records) as progress:
        for answers in answering(islice(reader, done, None)):
            if out:
                out.append(answers)
            progress.advance(len(answers))
