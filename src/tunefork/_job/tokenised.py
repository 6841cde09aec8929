"""Tokenising a job's data, and refusing whatever the data shows to be wrong, before any weights load."""

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tunefork._config import ADAPTERS, DataSettings, TrainSettings
from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.sequences import TEXT_TAKES, Takes
from tunefork._core.terminal import say, warn
from tunefork._data import Dataset, Options, Tokeniser, hold_out, load_sources, weigh
from tunefork._data.account import counted
from tunefork._data.overlap import near_duplicates
from tunefork._data.schema.columns import listed
from tunefork._data.schema.records import Document
from tunefork._data.splitting import (
    Keys,
    are_among,
    hold_out_ranks,
    keys_of_records,
    split_by_trained,
    without_held_out,
)
from tunefork._data.templates.markers import free_special_ids, spelled_out_markers
from tunefork._generation.settings import ServerSettings
from tunefork._job.heads import options_for, with_head, with_labels
from tunefork._job.inputs import Input, Inputs, of_model
from tunefork._job.job import Job
from tunefork._job.sources import open_sources, with_trained_defaults
from tunefork._job.stored import StoredSplit, trained_records
from tunefork._models.head_files import is_encoder

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource

D = TypeVar("D", bound=DataSettings)
T = TypeVar("T", bound=TrainSettings)

# A context can be 131,072 tokens, and few devices could train on a window of that length.
_DEFAULT_WINDOW = 2048
# Of the heavier label's total weight to the lighter one's.
_WORST_BALANCE = 2


@dataclass(frozen=True)
class TokenisedJob(Job[D]):
    """Its `prompt_format` is that of a model which is trained on this data."""

    takes: Takes | None
    data: Dataset
    eval_data: Dataset | None
    unused_columns: list[str]
    # The held-out records as prompts, for --eval-metric.
    metric_prompts: Dataset | None = None
    teacher: "ModelSource | None" = None

    @property
    def datasets(self) -> list[Dataset]:
        return [self.data] if self.eval_data is None else [self.data, self.eval_data]

    @property
    def is_held_out(self) -> bool:
        """Whether there are records to evaluate, and no stage trains any of them."""
        held, trained = self.eval_data, self.trained_keys
        return held is not None and not any(each.any() for each in are_among(held, trained))

    @property
    def trained_keys(self) -> Keys:
        """Of the records that this stage and the earlier ones train."""
        return np.concatenate([trained_records(self.settings.model), keys_of_records(self.data)])

    def check_rewards(self) -> None:
        for data in self.datasets if self.rewards.names else ():
            self.check_questions(self.rewards, [each.question for each in data if each.question])

    def inputs(self) -> Inputs:
        items = [*super().inputs().items]
        if len(ids := np.unique(np.concatenate([data.images["id"] for data in self.datasets]))):
            digest = hashlib.sha256(ids.astype("<i8").tobytes()).hexdigest()  # An image's id is a digest of its bytes.
            items.append(Input(setting="data", kind="images", location=self.settings.data[0], digest=digest))
        if self.teacher and isinstance(self.settings, TrainSettings) and (named := self.settings.teacher_model):
            items += of_model("teacher", named.name, self.teacher)
        return Inputs(items)


@phase("preparing the data")
def tokenise(
    job: Job[D], takes: Takes | None, new_tokens: int = 0, split: StoredSplit | None = None
) -> TokenisedJob[D]:
    """A prompt leaves room for `new_tokens`. A resumed run may bring its own `split`."""
    settings, model = job.settings, job.source
    added = add_named_tokens(model, settings)
    options = _options(settings, model.context_length)
    if takes and (takes in TEXT_TAKES or (takes == "whole_pairs" and is_encoder(model.config))):
        model = with_head(model, settings, takes)
        assert model.head
        options = options_for(model.head, settings)
    elif takes == "whole_pairs":
        options = replace(options, form=takes)
    elif takes == "prompts":
        longest = longest_prompt(settings.max_length, model.context_length, new_tokens)
        options = replace(options, form=takes, max_length=longest, every_turn=job.scores_every_turn(job.rewards))
    tokeniser = Tokeniser(model.tokenizer, model.stop_ids, options, None if model.head else model.processor)
    sources, eval_sources = job.data_sources[: len(settings.data)], job.data_sources[len(settings.data) :]
    data = load_sources(sources, tokeniser)
    prompt_format = job.prompt_format.trained_on(data, [each.reading for each in job.data_sources], new_tokens)
    eval_sources = [with_trained_defaults(each, prompt_format) for each in eval_sources]
    eval_data = load_sources(eval_sources, tokeniser) if eval_sources else None
    if model.head:
        model = with_labels(model, settings, data, eval_data)
    data, eval_data = _kept_apart(data, eval_data, settings, split)
    if settings.weights:
        data = weigh(data, settings.weights, settings.seed)
    model = _with_room_for(data, model, settings, added)

    template, unused = model.tokenizer.chat_template if settings.chat_template else None, []
    for label, each in (("data", data), ("held-out data", eval_data)):
        if each is not None:
            _check(label, each, model)
            say(f"{label}: {each.summary()}")
            for warning in each.warnings():
                warn(warning)
            template = next(filter(None, (part.store.account.chat_template for part in each.parts)), template)
            unused += [name for name in each.unused_columns if name not in unused]
    if template:  # It may have been extended for tools, and the model must be prompted as it was trained.
        model.tokenizer.chat_template = template
    if takes == "labels":
        _warn_of_imbalance(data, settings)
    if takes == "prompts":
        # A preview does not know the rewards, and shows the columns that they get.
        unused = [name for name in unused if job.rewards.names and not job.rewards.reads_column(name)]
    if unused:
        say(f"columns not used: {listed(unused)}.")

    rows = model.vocabulary_size if model.vocabulary_size > job.source.vocabulary_size else None
    written = sorted({*prompt_format.written_ids, *(free_special_ids(model.tokenizer) if new_tokens else ())})
    found = {"chat_template": template, "vocabulary_size": rows, "written_ids": written, "head": model.head}
    prompt_format = prompt_format.model_copy(update=found)
    opened: dict[str, Any] = vars(job) | {"source": model, "prompt_format": prompt_format}
    return TokenisedJob(**opened, takes=takes, data=data, eval_data=eval_data, unused_columns=unused)


def _kept_apart(
    data: Dataset, eval_data: Dataset | None, settings: DataSettings, split: StoredSplit | None
) -> tuple[Dataset, Dataset | None]:
    if split is not None:
        return hold_out_ranks(data, split) if settings.eval_share else (data, eval_data)
    if not settings.eval_share and eval_data is None:
        return data, None
    earlier = trained_records(settings.model)
    if eval_data is None:
        data, eval_data = hold_out(data, settings.eval_share or 0, settings.seed, earlier)
    eval_data, seen = split_by_trained(eval_data, earlier)
    if seen:
        say(f"{counted(seen.counts.kept, 'held-out record')} that an earlier stage trained on will not be evaluated.")
    elif any(each.any() for each in are_among(eval_data, earlier)):
        warn("An earlier stage trained on all the held-out records, so they measure training data. Give new ones.")
    if settings.eval_share:
        return data, eval_data
    if (rest := without_held_out(data, eval_data)) is None:
        warn("--eval-data has the prompt of every training record, so nothing is held out: it measures training data.")
        return data, eval_data
    if count := rest.counts.held_out:
        say(f"{counted(count, 'training record')} with the prompt of a held-out one will not be trained.")
    return rest, eval_data


def tokenise_for_training(opened: Job[T], takes: Takes, split: StoredSplit | None = None) -> TokenisedJob[T]:
    """Also checks the rewards, the tools, the teacher and the sampling server against the data."""
    settings = opened.settings
    job = tokenise(opened, takes, settings.new_tokens, split)
    if takes not in ("whole_pairs", *TEXT_TAKES):
        job.refuse_reward_model("Give it as --reward instead.")
    job.check_rewards()
    if job.eval_data is not None:
        _report_near_duplicates(job.data, job.eval_data)
    if settings.eval_metric:
        prompts = _held_out_prompts(opened, job)
        job.check_questions(job.eval_metrics, [each.question for each in prompts if each.question])
        job = replace(job, metric_prompts=prompts)
    if settings.new_tokens or settings.eval_metric:
        job.check_tools()
    if settings.teacher_model:
        from tunefork._models.teacher import open_teacher, refuse_unfit_teacher

        job.refuse_images_for("A teacher")
        teacher = open_teacher(settings.teacher_model, settings.trust_remote_code)
        for data in job.datasets:
            refuse_unfit_teacher(teacher, job.source, data, settings.new_tokens)
        job = replace(job, teacher=teacher)
    if isinstance(settings, ServerSettings) and settings.sampler:
        from tunefork._generation.sampling.server import refuse_absent_server

        job.refuse_images_for("--sampler")
        if not settings.dry_run:
            refuse_absent_server(settings, max(data.longest for data in job.datasets) + settings.new_tokens)
    return job


def _report_near_duplicates(data: Dataset, held_out: Dataset) -> None:
    if (found := near_duplicates(data, held_out)).held_out:
        warn(
            f"Near-duplicates of {counted(found.training, 'training record')} make up {found.held_out:,} of "
            f"{counted(held_out.counts.kept, 'held-out record')}, so the held-out scores may be too good. "
            f"`tunefork split` keeps them on one side.\n  held out: {found.example[0]}\n  trained:  {found.example[1]}"
        )


def _held_out_prompts(opened: Job[T], job: TokenisedJob[T]) -> Dataset:
    settings, model, held = job.settings, job.source, job.eval_data
    assert held is not None
    every_source, count = open_sources(settings, "prompts", opened.prompt_format), len(settings.data)
    sources = [with_trained_defaults(each, job.prompt_format) for each in every_source[count:]] or every_source[:count]
    for source in sources:
        if isinstance(first := next(source.records(as_prompts=True)), Document):
            raise RefusedError(f"--eval-metric needs prompts and their answers, and {first.place.path} is plain text.")
    options = Options(
        max_length=longest_prompt(None, model.context_length, 1),
        skip_bad_rows=settings.skip_bad_rows,
        form="prompts",
        every_turn=job.scores_every_turn(job.eval_metrics),
    )
    every = load_sources(sources, Tokeniser(model.tokenizer, model.stop_ids, options, model.processor))
    if settings.eval_data:
        every = split_by_trained(every, trained_records(settings.model))[0]
        say(f"prompts for --eval-metric: {every.summary()}")
        return every
    pairs = zip(every.parts, held.parts, strict=True)
    prompts = Dataset(
        [replace(own, taken=own.taken[np.isin(own.column("row"), of.column("row"))]) for own, of in pairs]
    )
    if lost := held.counts.kept - prompts.counts.kept:
        cause = f"{lost:,} of {held.counts.kept:,} held-out prompts are empty or fill the model's context"
        if not len(prompts):
            raise RefusedError(f"{cause}, so --eval-metric has nothing to score.")
        warn(f"{cause}, and --eval-metric leaves them out.")
    return prompts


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
            "Lower --max-length, or leave it out. --context-length extends a model."
        )
    if dataset.highest_id >= model.vocabulary_size:
        raise RefusedError(
            f"The {label} has the token {model.tokenizer.convert_ids_to_tokens(dataset.highest_id)!r}, which the "
            "tokenizer knows, the model has no embedding for, and no training record would teach it. "
            "Use the tokenizer that belongs to the model."
        )


def add_named_tokens(source: "ModelSource", settings: DataSettings) -> list[str]:
    """Adds the names in --train-tokens that are not tokens yet to the tokenizer, and returns those names."""
    named = getattr(settings, "train_tokens", None) or []
    if named and source.adapter and getattr(settings, "adapter", None) != "none":
        raise RefusedError(
            f"The adapter in {source.adapter} goes on training the tokens that it has. Leave out --train-tokens, "
            "or begin a new adapter on its `tunefork export`."
        )
    if "none" in named and len(named) > 1:
        raise RefusedError("--train-tokens takes either tokens or none.")
    known = source.tokenizer.get_vocab() if named else {}
    new = [name for name in dict.fromkeys(named) if name != "none" and name not in known]
    if new:
        source.tokenizer.add_tokens(new, special_tokens=True)
    # A model's own template is what it was trained on, however that is tokenised.
    if settings.chat_template and (spelled := spelled_out_markers(source.tokenizer)):
        warn(
            f"The tokenizer has no token for the template's {', '.join(spelled)}, so they are trained as text, and "
            f"one that closes a reply will show in it. --train-tokens '{','.join(spelled)}' makes them tokens."
        )
    return new


def _with_room_for(dataset: Dataset, source: "ModelSource", settings: DataSettings, added: list[str]) -> "ModelSource":
    """Rows are added only where the data needs one: some tokenizers have spare tokens that their model never had."""
    from tunefork._models.source import rows_in_adapter, token_names

    used = {*dataset.added_ids, *dataset.stop_ids}
    for name in added:
        if source.tokenizer.convert_tokens_to_ids(name) not in used:
            raise RefusedError(
                f"--train-tokens {name} is no token of the model's, and neither the data nor the template has it. "
                "Check its spelling."
            )
    new = list(range(source.vocabulary_size, len(source.tokenizer)))
    if not new or max([dataset.highest_id, *used]) < new[0]:
        return source
    if lacking := sorted(set(new) - rows_in_adapter(source)):
        adapter, named = getattr(settings, "adapter", "none"), getattr(settings, "train_tokens", None)
        cause = f"The model has no embedding for the tokenizer's {token_names(source, lacking)}"
        if (
            "train_tokens" not in ADAPTERS[adapter].options
            or named == ["none"]
            or (source.adapter and adapter != "none")
        ):
            raise RefusedError(
                f"{cause}, and this run cannot train new ones. Begin a new LoRA adapter without --train-tokens none, "
                "or use the tokenizer that belongs to the model."
            )
        warn(f"{cause}, so rows are added, which know nothing until they are trained.")
    return replace(source, vocabulary_size=len(source.tokenizer))
