"""`predict` on one rank. The data is read once to refuse what is wrong with it, and once more to answer it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from tunefork._commands.common.inference import frozen_policy, take_device
from tunefork._commands.common.inputs import check_questions, longest_prompt, refuse_images_for
from tunefork._commands.common.provenance import check_moved_base
from tunefork._commands.common.readings import open_sources
from tunefork._commands.common.settings import InferenceSettings
from tunefork._commands.predict.output import Predictions, line_of
from tunefork._commands.predict.prompts import PromptReader, Row
from tunefork._commands.predict.settings import PredictSettings
from tunefork._config import LaunchSettings
from tunefork._config.functions import Importer
from tunefork._config.rewards import FUNCTION_IN_FILE
from tunefork._core.errors import RefusedError
from tunefork._core.files import file_digest, sole_writer
from tunefork._core.sequences import without_images
from tunefork._core.streams import forgiving
from tunefork._core.terminal import say, warn
from tunefork._data import Options
from tunefork._data.account import counted
from tunefork._data.cache.token_cache import tokenizer_digest
from tunefork._data.sources import DataSource
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._distributed.launch import is_first_rank
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import join_ranks, local_rank, world_size
from tunefork._generation.rewards import RewardSet, open_rewards
from tunefork._generation.rewards.models import load_reward_models, open_reward_model
from tunefork._generation.rollout_generator import RolloutGenerator, SamplingOptions
from tunefork._generation.tools.toolbox import Toolbox, open_toolbox, schemas_of
from tunefork._models.source import ModelSource, defining_files, open_model_source
from tunefork._training.loggers.progress import RecordProgress

_RECORDS_CHECKED_AT_ONCE = 256
_PROBE_TOKENS = 320
# These may change between two starts of one job.
_NO_PART_OF_IDENTITY = {*LaunchSettings.model_fields, *InferenceSettings.model_fields}
_NO_PART_OF_IDENTITY |= {"model", "base", "checkpoint", "data", "out", "overwrite", "chat_template"}


@dataclass
class _Survey:
    records: int = 0
    unanswerable: int = 0
    # Real tokens, for the start-up checks.
    text: list[int] = field(default_factory=list)
    # A digest of them all.
    images: Any = field(default_factory=hashlib.sha256)


@forgiving("stderr")
def predict_rank(request: dict[str, Any]) -> dict[str, Any]:
    settings = PredictSettings.model_validate(request)
    toolbox = open_toolbox(settings, importer := Importer())
    sources, rewards = (
        open_sources(settings, "prompts", schemas_of(toolbox)),
        open_rewards(settings.reward or [], importer=importer),
    )
    if any(path.resolve() == settings.out.resolve() for source in sources for path in source.paths):
        raise RefusedError(f"{settings.out} is part of the data. Choose another --out.")
    model = open_model_source(settings)
    check_moved_base(settings, model)
    if model.is_reward_model:
        raise RefusedError(f"{settings.model} is a reward model, which writes no text. Give it as --metric instead.")
    if toolbox:
        ToolTurns(model.tokenizer, model.stop_ids).stop_of_call(toolbox.schemas)
    longest = longest_prompt(settings.max_length, model.context_length, settings.max_new_tokens)
    reader = PromptReader(sources, model, Options(longest, skip_bad_rows=settings.skip_bad_rows, form="prompts"))
    judges = {name: open_reward_model(name, settings.trust_remote_code) for name in rewards.models}
    survey = _survey(reader, settings, model, rewards, judges)
    refuse_images_for(model, "--tools" if toolbox else None)
    for warning in (*(each for source in sources for each in source.warnings), *reader.form.writer.notes()):
        warn(warning)

    out = Predictions(settings.out)
    with ExitStack() as stack:
        if is_first_rank():
            stack.enter_context(sole_writer(settings.out))
            identity = _identity(settings, sources, model, survey)
            out.open(identity, (row.columns for row in reader), settings.overwrite)
        if out.count:
            say(f"{settings.out} already has {out.count:,} of the {counted(survey.records)}.")
        if out.count < survey.records or world_size() > 1:
            _predict(settings, reader, model, rewards, judges, toolbox, survey, out)
    return {"out": str(out.path), "records": survey.records, "unanswered": survey.unanswerable, "metrics": out.metrics}


def _survey(
    reader: PromptReader, settings: PredictSettings, model: ModelSource, rewards: RewardSet, judges: dict[str, Any]
) -> _Survey:
    survey, rows, first_problem = _Survey(), iter(reader), ""
    while some := list(islice(rows, _RECORDS_CHECKED_AT_ONCE)):
        examples = [row.example for row in some if row.example]
        check_questions(rewards, settings.reward or [], judges, model, [e.question for e in examples if e.question])
        survey.records += len(some)
        survey.unanswerable += len(some) - len(examples)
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


def _identity(settings: PredictSettings, sources: list[DataSource], model: ModelSource, survey: _Survey) -> str:
    # Of the weights alone, since a config names paths.
    weights = [file_digest(path) for path in defining_files(model) if Path(path).suffix != ".json"]
    parts: list[Any] = [weights, tokenizer_digest(model.tokenizer), [source.fingerprint() for source in sources]]
    files = (Path(name.partition(".py:")[0].removesuffix(".py") + ".py") for name in settings.tools or ())
    parts += [file_digest(path) for path in files if path.is_file()]
    parts += [source.reading.tools for source in sources if source.reading.tools]
    matches = (FUNCTION_IN_FILE.fullmatch(name) for name in settings.reward or ())
    parts.append([file_digest(Path(match["file"])) for match in matches if match])
    parts += [survey.images.hexdigest(), model.processor.identity] if model.processor and model.needs_tower else []
    described = [parts, settings.model_dump(mode="json", exclude=_NO_PART_OF_IDENTITY, exclude_defaults=True)]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()


def _predict(
    settings: PredictSettings,
    reader: PromptReader,
    model: ModelSource,
    rewards: RewardSet,
    judges: dict[str, ModelSource],
    toolbox: Toolbox | None,
    survey: _Survey,
    out: Predictions,
) -> None:
    with take_device(settings, model, local_rank()) as (device, precision), join_ranks(device) as ranks:
        text, done, cut_off = np.array(survey.text), ranks.broadcast_object(out.count), 0
        policy = frozen_policy(model, device, precision, text, settings.plain, ranks)
        load_reward_models(rewards, judges, device, precision, ranks, settings.plain)
        sampling = SamplingOptions(settings.max_new_tokens, settings.temperature, settings.seed)
        generator = RolloutGenerator(
            policy, Parallel(policy, ranks), rewards, sampling, model, reader.form.stop_ids, toolbox
        )
        generator.choose_paths(text, settings.plain)
        with RecordProgress(done, survey.records) as progress:
            for rows in _in_parts(islice(reader, done, None), generator.sampler.most_rows * ranks.size):
                examples = [row.example for row in rows if row.example]
                completions = generator.sample(examples, step=0) if examples else []
                cut_off += sum(not each.has_stopped for (each,) in completions)
                scores = zip(completions, generator.score(examples, completions) if examples else [], strict=True)
                lines = [_line(row, scores) for row in rows]
                if ranks.is_first:
                    out.append(lines)
                progress.advance(len(rows))
    if cut_off:
        warn(f"{cut_off:,} of the replies were cut off at {settings.max_new_tokens:,} tokens (--max-new-tokens).")


def _in_parts(rows: Iterator[Row], decode_batch: int) -> Iterator[list[Row]]:
    """The first lines come soon. Later parts are larger, so that new prompts take the slots of finished replies."""
    size = decode_batch
    while part := list(islice(rows, size)):
        yield part
        size = 3 * decode_batch


def _line(row: Row, scores: Iterator[Any]) -> dict[str, Any]:
    if not row.example:
        return line_of(row.columns, prediction=None, error=row.problem)
    (completion,), (score,) = next(scores)
    episode = completion.transcript and completion.transcript.messages
    return line_of(
        row.columns,
        prediction=score.text,
        tool_calls=score.response.tool_calls,
        episode=episode,
        scores=score.by_reward,
    )
