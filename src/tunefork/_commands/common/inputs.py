"""Reading a job's model description and data, all before any weights load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from tunefork._commands.common.readings import open_sources
from tunefork._config import DataSettings, TrainSettings
from tunefork._config.functions import Importer
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, Takes
from tunefork._core.terminal import say, warn
from tunefork._data import Dataset, Options, Tokeniser, hold_out, load_sources, weigh
from tunefork._data.problems import BadRow
from tunefork._data.schema.columns import listed
from tunefork._data.schema.records import Document
from tunefork._data.sources import DataSource
from tunefork._data.suitability import lacks_reply, objection
from tunefork._data.templates.rendering import Tools
from tunefork._data.templates.scoring import ScoringEncoder
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._data.tokenising import refusal_of
from tunefork._generation.rewards import RewardSet, open_rewards
from tunefork._generation.rewards.built_in import refuse_unreadable_calls
from tunefork._generation.settings import RolloutSettings, ServerSettings
from tunefork._generation.tools.toolbox import Toolbox, open_toolbox, schemas_of
from tunefork._objectives.distill.settings import DistillSettings

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource

# A context can be 131,072 tokens, and few devices could train on a window of that length.
_DEFAULT_WINDOW = 2048
# Of the heavier label's total weight to the lighter one's.
_WORST_BALANCE = 2


@dataclass(frozen=True)
class Inputs:
    source: "ModelSource"
    dataset: Dataset
    eval_dataset: Dataset | None
    # By their names in --reward.
    reward_models: Mapping[str, "ModelSource"] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)
    # --eval-metric, and the held-out records as its prompts.
    metrics: RewardSet | None = None
    metric_prompts: Dataset | None = None
    toolbox: Toolbox | None = None
    teacher: "ModelSource | None" = None


def read_inputs(
    settings: DataSettings,
    takes: Takes | None = "replies",
    new_tokens: int = 0,
    rewards_read: Callable[[str], bool] | None = None,
    tools: Tools = None,
) -> Inputs:
    """Data of another kind than the job `takes` is refused; None takes any. A prompt leaves room for `new_tokens`."""
    opened = open_sources(settings, takes, tools)
    sources, eval_sources = opened[: len(settings.data)], opened[len(settings.data) :]
    takes = takes or _only_use(opened)
    for source in opened:
        _check_first_record(source, settings, takes)
    # Imported late, so that a bad file is refused without the seconds that torch takes to load.
    from tunefork._commands.common.vocabulary import add_named_tokens, with_room_for
    from tunefork._models.source import open_model_source

    model = open_model_source(settings)
    added = add_named_tokens(model, settings)
    options = _options(settings, model.context_length)
    if takes == "whole_pairs":
        options = replace(options, form=takes)
    elif takes == "prompts":
        options = replace(
            options, form=takes, max_length=longest_prompt(settings.max_length, model.context_length, new_tokens)
        )
    tokeniser = Tokeniser(model.tokenizer, model.stop_ids, options, model.processor)
    dataset = load_sources(sources, tokeniser)
    eval_dataset = load_sources(eval_sources, tokeniser) if eval_sources else None
    if settings.eval_share:
        dataset, eval_dataset = hold_out(dataset, settings.eval_share, settings.seed)
    if settings.weights:
        dataset = weigh(dataset, settings.weights, settings.seed)
    model = with_room_for(dataset, model, settings, added)

    for label, each in (("data", dataset), ("held-out data", eval_dataset)):
        if each is not None:
            _check(label, each, model)
            say(f"{label}: {each.summary()}")
            for warning in each.warnings():
                warn(warning)
            _adopt_template(model, each)
    if takes == "labels":
        _warn_of_imbalance(dataset, settings)
    same = "prompt_digest" if takes == "prompts" else "digest"
    if eval_dataset is not None and (seen := np.isin(eval_dataset.column(same), dataset.column(same)).sum()):
        warn(f"{seen:,} of {len(eval_dataset):,} held-out examples are also trained, which flatters the held-out loss.")
    unused = list(dict.fromkeys(dataset.unused_columns + (eval_dataset.unused_columns if eval_dataset else [])))
    if takes == "prompts":
        # A preview does not know the rewards, and shows the columns that they get.
        unused = [name for name in unused if rewards_read and not rewards_read(name)]
    if unused:
        say(f"columns not used: {listed(unused)}.")
    return Inputs(model, dataset, eval_dataset, unused_columns=unused)


def _only_use(sources: list[DataSource]) -> Takes | None:
    for source in sources:
        if all(map(lacks_reply, source.records())):
            warn(
                f"{source.name} has no replies, so the data is read as grpo and ppo read it. "
                "If a column holds replies, name it with --columns completion=NAME."
            )
            return "prompts"
    return None


def _check_first_record(source: DataSource, settings: DataSettings, takes: Takes | None) -> None:
    """It shows most mistakes, such as columns that are not recognised, and what kind all the others are."""
    for record in source.records(as_prompts=takes == "prompts"):
        if not isinstance(record, BadRow):
            if takes and (cause := objection(record, takes)):
                raise RefusedError(str(BadRow(record.place, cause)))
            break
        if not settings.skip_bad_rows:
            raise refusal_of(record)
    for warning in source.warnings:
        warn(warning)


def _options(settings: DataSettings, context: int | None) -> Options:
    max_length = settings.max_length or context
    # config.yaml records the context as the max_length, and must give the same windows when it is used again.
    usual_window = min(_DEFAULT_WINDOW, context or _DEFAULT_WINDOW) if max_length == context else max_length
    if settings.window and max_length and settings.window > max_length:
        raise RefusedError(f"--window cannot be over the {max_length:,} tokens that a record may have (--max-length).")
    return Options(max_length, settings.window or usual_window, settings.skip_bad_rows)


def longest_prompt(max_length: int | None, context: int | None, new_tokens: int) -> int | None:
    if context is None:
        return max_length
    if new_tokens >= context:
        raise RefusedError(
            f"--max-new-tokens {new_tokens} leaves no room for a prompt, since the model takes {context:,} tokens. "
            "Lower it."
        )
    return min(max_length or context, context - new_tokens)


def _warn_of_imbalance(dataset: Dataset, settings: DataSettings) -> None:
    good, bad = (np.count_nonzero(dataset.column(name)) for name in ("has_good", "has_bad"))
    counts = f"The data has {good:,} good and {bad:,} bad replies"
    if not good or not bad:
        warn(f"{counts}. kto learns from the contrast, so add {'bad' if good else 'good'} ones or check the labels.")
        return
    # A preview has no such settings.
    good_weight, bad_weight = (getattr(settings, name, 1) for name in ("good_weight", "bad_weight"))
    if good * good_weight > _WORST_BALANCE * bad * bad_weight:
        warn(f"{counts}, so the good ones dominate. --bad-weight {good * good_weight / bad:.3g} evens them out.")
    elif bad * bad_weight > _WORST_BALANCE * good * good_weight:
        warn(f"{counts}, so the bad ones dominate. --good-weight {bad * bad_weight / good:.3g} evens them out.")


def _check(label: str, dataset: Dataset, model: "ModelSource") -> None:
    if model.context_length and dataset.longest > model.context_length:
        raise RefusedError(
            f"The {label} has a record of {dataset.longest:,} tokens, and the model takes {model.context_length:,}. "
            "Lower --max-length, or leave it out."
        )
    if dataset.highest_id >= model.vocabulary_size:
        raise RefusedError(
            f"The {label} has the token {model.tokenizer.convert_ids_to_tokens(dataset.highest_id)!r}, which the "
            "tokenizer knows, the model has no embedding for, and no training record would teach it. "
            "Use the tokenizer that belongs to the model."
        )


def _adopt_template(model: "ModelSource", dataset: Dataset) -> None:
    """The tokenizer is saved with the model, which must be prompted as it was trained."""
    for part in dataset.parts:
        if part.store.account.chat_template:
            model.tokenizer.chat_template = part.store.account.chat_template


def read_inputs_and_rewards(settings: TrainSettings, takes: Takes) -> tuple[Inputs, RewardSet | None]:
    """All that can be read, and refused, before any weights load."""
    importer, rewards = Importer(), None
    toolbox = open_toolbox(settings, importer)
    if isinstance(settings, RolloutSettings):
        rewards = open_rewards(settings.reward, settings.reward_weights, importer)
    inputs = read_inputs(
        settings, takes, settings.new_tokens, rewards.reads_column if rewards else None, schemas_of(toolbox)
    )
    inputs = replace(inputs, toolbox=toolbox)
    refuse_images_for(inputs.source, "distill" if isinstance(settings, DistillSettings) else None)
    refuse_images_for(inputs.source, "--sampler" if getattr(settings, "sampler", None) else None)
    refuse_images_for(inputs.source, "--tools" if toolbox and (settings.new_tokens or settings.eval_metric) else None)
    if inputs.source.is_reward_model and takes != "whole_pairs":
        raise RefusedError(f"{settings.model} is a reward model, which writes no text. Give it as --reward instead.")
    if rewards:
        assert isinstance(settings, RolloutSettings)
        inputs = _with_checked(rewards, settings.reward, inputs, settings, inputs.dataset, inputs.eval_dataset)
    if settings.eval_metric:
        metrics, prompts = open_rewards(settings.eval_metric, importer=importer), _held_out_prompts(settings, inputs)
        inputs = _with_checked(metrics, settings.eval_metric, inputs, settings, prompts)
        inputs = replace(inputs, metrics=metrics, metric_prompts=prompts)
    if toolbox and (settings.new_tokens or settings.eval_metric):
        ToolTurns(inputs.source.tokenizer, inputs.source.stop_ids).stop_of_call(toolbox.schemas)
    if isinstance(settings, DistillSettings):
        inputs = _with_teacher(inputs, settings)
    if isinstance(settings, ServerSettings) and settings.sampler and not settings.dry_run:
        from tunefork._generation.sampling.server import refuse_absent_server

        longest = max(data.longest for data in (inputs.dataset, inputs.eval_dataset) if data)
        refuse_absent_server(settings, longest + settings.new_tokens)
    return inputs, rewards


def refuse_images_for(source: "ModelSource", feature: str | None) -> None:
    if feature and source.needs_tower:
        raise RefusedError(f"{feature} does not work with images, and the data has some.")


def _with_teacher(inputs: Inputs, settings: DistillSettings) -> Inputs:
    from tunefork._models.teacher import open_teacher, refuse_unfit_teacher

    teacher = open_teacher(settings.teacher_settings, settings.teacher_quantize)
    for data in filter(None, (inputs.dataset, inputs.eval_dataset)):
        refuse_unfit_teacher(teacher, inputs.source, data, settings.new_tokens)
    return replace(inputs, teacher=teacher)


def _with_checked(
    rewards: RewardSet, names: list[str], inputs: Inputs, settings: TrainSettings, *datasets: Dataset | None
) -> Inputs:
    """Adds the reward models."""
    from tunefork._generation.rewards.models import open_reward_model

    models = {name: open_reward_model(name, settings.trust_remote_code) for name in rewards.models}
    for data in filter(None, datasets):
        check_questions(rewards, names, models, inputs.source, [each.question for each in data if each.question])
    return replace(inputs, reward_models={**inputs.reward_models, **models})


def check_questions(
    rewards: RewardSet,
    names: list[str],
    models: Mapping[str, "ModelSource"],
    source: "ModelSource",
    questions: list[Question],
) -> None:
    """Refuse records that could not be scored."""
    rewards.check(questions)
    for model in models.values():
        refuse_images_for(source, "A reward model")
        ScoringEncoder(model.tokenizer, model.stop_ids).check(questions)
    if "tool_call" in names:
        refuse_unreadable_calls(source.tokenizer, source.stop_ids, questions)


def _held_out_prompts(settings: TrainSettings, inputs: Inputs) -> Dataset:
    model, held, count = inputs.source, inputs.eval_dataset, len(settings.data)
    assert held is not None
    opened = open_sources(settings, "prompts", schemas_of(inputs.toolbox))
    sources = opened[count:] or opened[:count]
    for source in sources:
        if isinstance(first := next(source.records(as_prompts=True)), Document):
            raise RefusedError(f"--eval-metric needs prompts and their answers, and {first.place.path} is plain text.")
    longest = longest_prompt(settings.max_length, model.context_length, settings.metric_tokens)
    options = Options(max_length=longest, skip_bad_rows=settings.skip_bad_rows, form="prompts")
    every = load_sources(sources, Tokeniser(model.tokenizer, model.stop_ids, options, model.processor))
    pairs = zip(every.parts, held.parts, strict=True)
    prompts = Dataset(
        [replace(own, taken=own.taken[np.isin(own.column("row"), of.column("row"))]) for own, of in pairs]
    )
    if lost := held.counts.kept - len(prompts):
        cause = f"{lost:,} of {held.counts.kept:,} held-out prompts leave no room for --eval-max-new-tokens"
        if not len(prompts):
            raise RefusedError(f"{cause}. Lower it.")
        warn(f"{cause}, or are empty, and --eval-metric leaves them out.")
    return prompts
