"""`predict` on one rank. The data is streamed twice: once to refuse what is wrong with it, and once to answer it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from tunefork._core.errors import RefusedError
from tunefork._core.files import sole_writer
from tunefork._core.sequences import Example, Image, without_images
from tunefork._core.streams import forgiving
from tunefork._core.terminal import say, warn
from tunefork._data import Options
from tunefork._data.account import Event, counted
from tunefork._data.forms import Prompts
from tunefork._data.problems import BadRecordError, BadRow
from tunefork._data.schema.images import without_bytes
from tunefork._data.schema.records import Prompt, Record
from tunefork._data.sources import DataSource, objection
from tunefork._data.tokenising import refusal_of
from tunefork._distributed.launch import is_first_rank
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import world_size
from tunefork._evaluation.prediction_file import Predictions, line_of
from tunefork._evaluation.settings import PredictSettings
from tunefork._generation.rollout_generator import SamplingOptions
from tunefork._job.building import build_generator, load_frozen_policy, load_reward_models
from tunefork._job.hardware import take_hardware
from tunefork._job.inputs import Input, Inputs
from tunefork._job.job import Job, open_job
from tunefork._job.prompt_format import reply_limit
from tunefork._job.tokenised import longest_prompt
from tunefork._models.source import ModelSource
from tunefork._training.progress import RecordProgress

_RECORDS_CHECKED_AT_ONCE = 256
_PROBE_TOKENS = 320


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    examples: Sequence[Example] = ()
    """The last asks for the record's reply, and any others for its earlier turns."""
    problem: str = ""
    """Why there is no example."""
    images: tuple[Image, ...] = ()
    """The processor finds an image only while something holds it."""
    answer_tokens: int = 0


class PromptReader:
    def __init__(self, sources: Sequence[DataSource], model: ModelSource, options: Options) -> None:
        self._sources, self._options = sources, options
        self.form = Prompts(model.tokenizer, model.stop_ids, options, model.processor)
        for source in sources:
            source.read_for(model_takes_images=bool(model.processor))

    def __iter__(self) -> Iterator[Row]:
        """One for every record, also for those that cannot be answered."""
        records = chain.from_iterable(source.records(as_prompts=True) for source in self._sources)
        return (self._row(number, record) for number, record in enumerate(records))

    def _row(self, number: int, record: Record | BadRow) -> Row:
        if isinstance(record, BadRow):
            if not self._options.skip_bad_rows:
                raise refusal_of(record)
            return Row(
                without_bytes(record.values) if isinstance(record.values, dict) else {},
                (),
                f"{record.place}: {record.cause}",
            )
        if not isinstance(record, Prompt):
            raise RefusedError(str(BadRow(record.place, objection(record, "prompts") or "")))
        try:
            if turns := self.form.write(record.conversation):
                self.form.writer.refuse_losses(record.conversation)
        except BadRecordError as error:
            return self._row(number, BadRow(record.place, str(error), record.row))
        events: list[Event] = []
        place, columns = f"{record.place.path.name}, {record.place}", without_bytes(record.row or {})
        if entries := self.form.entries(record, place, [self.form.encode(turns)], events.append):
            examples = [replace(each.example, row=number) for each in entries]
            return Row(columns, examples, "", turns[-1].images, max(each.answer_tokens for each in entries))
        is_long = events == ["long_prompt"]
        return Row(columns, (), f"the prompt is over {self._options.max_length} tokens." if is_long else "no prompt.")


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
    job = open_job(PredictSettings.model_validate(request), "prompts", option="--metric")
    settings, model = job.settings, job.source
    job.refuse_reward_model("Give it as --metric instead.")
    options = Options(
        longest_prompt(settings.max_length, model.context_length, 1),
        skip_bad_rows=settings.skip_bad_rows,
        form="prompts",
        every_turn=job.scores_every_turn(job.rewards),
    )
    reader = PromptReader(job.data_sources, model, options)
    said = {each for source in job.data_sources for each in source.warnings}
    survey = _survey(job, reader)
    job.check_tools()
    for warning in (*(each for source in job.data_sources for each in source.warnings), *reader.form.writer.notes()):
        if warning not in said:
            warn(warning)

    out = Predictions(settings.out)
    with ExitStack() as stack:
        if is_first_rank():
            stack.enter_context(sole_writer(settings.out))
            images = Input(setting="data", kind="images", location=settings.data[0], digest=survey.images.hexdigest())
            inputs = Inputs([*job.inputs().items, *[images] * model.needs_tower])
            out.open(job, inputs, (row.columns for row in reader))
        if out.count:
            say(f"{settings.out} already has {out.count:,} of the {counted(survey.records)}.")
        if out.count < survey.records or world_size() > 1:
            _predict(job, reader, survey, out)
        out.finish()
    if out.cut_off:
        warn(f"{out.cut_off:,} of the replies were cut off by --max-new-tokens or the context. They say `cut_off`.")
    counts = {"records": survey.records, "unanswered": survey.unanswerable, "cut_off": out.cut_off}
    return {"out": str(out.path), **counts, "metrics": out.metrics}


def _survey(job: Job[PredictSettings], reader: PromptReader) -> _Survey:
    survey, rows, first_problem = _Survey(), iter(reader), ""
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
        warn(f"{counted(survey.unanswerable)} will get an `error` and no prediction. The first: {first_problem}")
    return survey


def _predict(job: Job[PredictSettings], reader: PromptReader, survey: _Survey, out: Predictions) -> None:
    settings = job.settings
    with take_hardware(settings, job.source) as hardware:
        ranks, text = hardware.ranks, np.array(survey.text)
        done = ranks.broadcast_object(out.count)
        limit = settings.max_new_tokens or reply_limit(job.prompt_format, survey.longest_answer)
        limit = min(limit, job.source.context_length or limit)
        load_reward_models(job, hardware)
        policy, plan = load_frozen_policy(job.source, hardware, text, limit, bool(job.toolbox))
        sampling = SamplingOptions(limit, settings.temperature, settings.seed)
        generator = build_generator(job, policy, Parallel(policy, ranks), plan, sampling, reader.form.stop_ids)
        with RecordProgress(done, survey.records) as progress:
            for rows in _in_parts(islice(reader, done, None), generator.sampler.most_rows * ranks.size):
                examples = [each for row in rows for each in row.examples]
                completions = generator.sample(examples, step=0) if examples else []
                scores = zip(completions, generator.score(examples, completions) if examples else [], strict=True)
                lines = [_line(row, scores) for row in rows]
                if ranks.is_first:
                    out.append(lines)
                progress.advance(len(rows))


def _in_parts(rows: Iterator[Row], decode_batch: int) -> Iterator[list[Row]]:
    """The first lines come soon. Later parts are larger, so that new prompts take the slots of finished replies."""
    size = decode_batch
    while part := list(islice(rows, size)):
        yield part
        size = 3 * decode_batch


def _line(row: Row, scores: Iterator[Any]) -> dict[str, Any]:
    if not row.examples:
        return line_of(row.columns, prediction=None, error=row.problem)
    *earlier, last = (
        {
            "prediction": score.text,
            "cut_off": not completion.has_stopped,
            "tool_calls": score.response.tool_calls,
            "episode": completion.transcript and completion.transcript.messages,
            "scores": score.by_reward,
        }
        for (completion,), (score,) in islice(scores, len(row.examples))
    )
    return line_of(row.columns, **last, earlier_turns=[line_of({}, **each) for each in earlier])
