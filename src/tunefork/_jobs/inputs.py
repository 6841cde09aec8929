"""Reading a job's model description and data, all before any weights load."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tunefork._config import DataSettings
from tunefork._data import Dataset, Options, Tokeniser, hold_out, load_sources, weigh
from tunefork._data.problems import BadRow
from tunefork._data.sources import Source, open_source
from tunefork._data.tokenising import objection_to_sft, refusal_of
from tunefork._errors import RefusedError
from tunefork._terminal import say, warn

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource

# A context can be 131,072 tokens, and few devices could train on a window of that length.
_DEFAULT_WINDOW = 2048


@dataclass(frozen=True)
class Inputs:
    source: "ModelSource"
    dataset: Dataset
    eval_dataset: Dataset | None


def read_inputs(settings: DataSettings, takes_labels: bool = False) -> Inputs:
    """Pairs and labelled records are refused, unless the job `takes_labels`."""
    sources = [_open(name, settings, takes_labels) for name in settings.data]
    eval_sources = [_open(name, settings, takes_labels) for name in settings.eval_data or ()]
    # Imported late, so that a bad file is refused without the seconds that torch takes to load.
    from tunefork._models.source import open_source as open_model

    model = open_model(settings)
    tokeniser = Tokeniser(model.tokenizer, model.stop_ids, _options(settings, model.context_length))
    dataset = load_sources(sources, tokeniser)
    eval_dataset = load_sources(eval_sources, tokeniser) if eval_sources else None
    if settings.eval_share:
        dataset, eval_dataset = hold_out(dataset, settings.eval_share, settings.seed)
    if settings.weights:
        dataset = weigh(dataset, settings.weights, settings.seed)

    for label, each in (("data", dataset), ("held-out data", eval_dataset)):
        if each is not None:
            _check(label, each, model, takes_labels)
            say(f"{label}: {each.summary()}")
            for warning in each.warnings():
                warn(warning)
            _adopt_template(model, each)
    if eval_dataset is not None and (seen := np.isin(eval_dataset.column("digest"), dataset.column("digest")).sum()):
        warn(f"{seen:,} of {len(eval_dataset):,} held-out examples are also trained, which flatters the held-out loss.")
    return Inputs(model, dataset, eval_dataset)


def _open(name: str, settings: DataSettings, takes_labels: bool) -> Source:
    """The first record shows most mistakes, such as columns that are not recognised."""
    source = open_source(name)
    first = next(source.records(settings.columns))
    if isinstance(first, BadRow):
        if not settings.skip_bad_rows:
            raise refusal_of(first)
    elif not takes_labels and (objection := objection_to_sft(first)):
        raise RefusedError(str(BadRow(first.place, objection)))
    for warning in source.warnings:
        warn(warning)
    return source


def _options(settings: DataSettings, context: int | None) -> Options:
    max_length = settings.max_length or context
    # config.yaml records the context as the max_length, and must give the same windows when it is used again.
    usual_window = min(_DEFAULT_WINDOW, context or _DEFAULT_WINDOW) if max_length == context else max_length
    if settings.window and max_length and settings.window > max_length:
        raise RefusedError(f"--window cannot be over the {max_length:,} tokens that a record may have (--max-length).")
    return Options(settings.columns, max_length, settings.window or usual_window, settings.skip_bad_rows)


def _check(label: str, dataset: Dataset, model: "ModelSource", takes_labels: bool) -> None:
    for part in dataset.parts:
        if not takes_labels and (objection := part.store.account.objection_to_sft):
            raise RefusedError(f"{part.name}, {objection}")
    if model.context_length and dataset.longest > model.context_length:
        raise RefusedError(
            f"The {label} has a record of {dataset.longest:,} tokens, and the model takes {model.context_length:,}. "
            "Lower --max-length, or leave it out."
        )
    if dataset.highest_id >= model.vocabulary_size:
        raise RefusedError(
            f"The {label} has the token {model.tokenizer.convert_ids_to_tokens(dataset.highest_id)!r}, which the "
            "tokenizer knows and the model has no embedding for. Use the tokenizer that belongs to the model."
        )


def _adopt_template(model: "ModelSource", dataset: Dataset) -> None:
    """The tokenizer is saved with the model, which must be prompted as it was trained."""
    for part in dataset.parts:
        if part.store.account.chat_template:
            model.tokenizer.chat_template = part.store.account.chat_template
