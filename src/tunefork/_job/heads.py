"""Choosing the `Head` that a job trains or uses, from its method, its model and its data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tunefork._config import DataSettings
from tunefork._config.settings import RecordSettings
from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._core.heads import Head, Kind, labels_in
from tunefork._core.sequences import TEXT_TAKES, Takes
from tunefork._core.terminal import say, warn
from tunefork._data import Dataset, Options
from tunefork._data.account import MOST_LABELS, counted
from tunefork._data.schema.columns import listed
from tunefork._data.schema.texts import number_in
from tunefork._models.head_files import ENCODERS, is_encoder, saved_head
from tunefork._models.location import ModelLocation, read_json, refusing_unreadable
from tunefork._objectives.head_settings import DeclaresHead, Problem, WantedHead
from tunefork._objectives.methods import METHODS

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource


def refuse_unfit_model(name: str, location: ModelLocation, takes: Takes | None) -> None:
    """For a job that needs a language model, or a reward model. It needs no torch, and so can precede the data."""
    if takes in TEXT_TAKES:
        return
    with refusing_unreadable(location.base):
        config = SimpleNamespace(**{"model_type": None, **read_json(location.base_files, "config.json")})
    head = saved_head(location)
    gives_rewards = head.kind == "reward" if head else location.adapter_config.get("task_type") == "SEQ_CLS"
    if (takes in ("whole_pairs", None) and gives_rewards) or (takes == "whole_pairs" and is_encoder(config)):
        return
    if head:
        fitting = next(each for each, method in METHODS.items() if method.takes == head.takes)
        raise RefusedError(
            f"{name} is {head.name}, which writes no text. Use it with eval or predict, or train it with {fitting}."
        )
    if is_encoder(config):
        raise RefusedError(
            f"{name} is an encoder, which writes no text. Train it with classify, embed, rerank or reward, or use a "
            "causal language model."
        )


def refuse_unknown_encoder(name: str, source: "ModelSource", takes: Takes | None) -> None:
    if takes in TEXT_TAKES:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        family, is_decoder = source.config.model_type, getattr(source.config, "is_decoder", False)
        if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and family not in ENCODERS and not is_decoder:
            raise RefusedError(f"{name} is a {family} encoder. Use a decoder, or one of {', '.join(ENCODERS)}.")


def _wanted(settings: RecordSettings) -> WantedHead:
    return settings.wanted_head if isinstance(settings, DeclaresHead) else WantedHead()


def with_head(source: "ModelSource", settings: DataSettings, takes: Takes) -> "ModelSource":
    """With all of the head that is known before the data has been read."""
    if (settings.max_length or 0) > (source.context_length or math.inf):
        raise RefusedError(f"--max-length cannot be over the {source.context_length:,} tokens that the model takes.")
    saved = source.saved_head if source.saved_head and source.saved_head.takes == takes else None
    found: dict[str, Any] = {"max_length": settings.max_length or (saved and saved.max_length) or source.context_length}
    if takes == "queries":
        head = saved or Head(kind="vector", pooling="mean" if is_encoder(source.config) else "lasttoken")
        wanted, width = _wanted(settings), source.config.get_text_config().hidden_size
        found |= {"prompts": {**head.prompts, **wanted.prompts}, "pooling": wanted.pooling or head.pooling}
        if wanted.least_width > width:
            raise RefusedError(f"--matryoshka takes sizes up to the embedding's {width:,} dimensions.")
    elif takes == "classes":
        head = saved or Head(kind="label")
    else:
        head = Head(kind="relevance" if takes == "relevance" else "reward", takes_pairs=True)
    return replace(source, head=head.model_copy(update=found))


def options_for(head: Head, settings: RecordSettings) -> Options:
    return Options(
        head.max_length,
        skip_bad_rows=settings.skip_bad_rows,
        form=head.takes,
        has_head=True,
        prompts=(head.prompt_for("query"), head.prompt_for("document")),
        # Not the run's seed, so that the points of a sweep and a later eval all rank the same candidates.
        random_negatives=(_wanted(settings).random_negatives, 0) if head.kind == "relevance" else (0, 0),
    )


def with_labels(
    source: "ModelSource", settings: DataSettings, data: Dataset, held_out: Dataset | None
) -> "ModelSource":
    """A classifier keeps its labels if the data has no others. Only a job that declares its head changes them."""
    head = source.head
    assert head
    if head.takes == "classes":
        traits = _traits_of(data)
        if {"pair", "single"} <= traits | (_traits_of(held_out) if held_out else set()):
            raise RefusedError("Some of the data has pairs of texts, and some single texts. Give one kind.")
        if isinstance(settings, DeclaresHead):
            head = _for_training(head, settings.wanted_head.problem, data)
        elif source.record and head.takes_pairs != ("pair" in traits):
            raise RefusedError(
                f"The model was trained on {'pairs of' if head.takes_pairs else 'single'} texts, and the data has the "
                "other kind. Check --columns."
            )
        head = head.model_copy(update={"takes_pairs": "pair" in traits})
        for each in filter(None, (data, held_out)):
            _refuse_other_labels(head, each)
    if source.adapter and source.saved_head and not head.has_outputs_of(source.saved_head):
        raise RefusedError(
            f"The adapter in {source.adapter} has another head or other labels. "
            "Begin a new run on its `tunefork export`."
        )
    return replace(source, head=head)


def _for_training(head: Head, problem: Problem, data: Dataset) -> Head:
    """A model that is no classifier yet has a `head` without labels, which fits no data."""
    if problem in ("auto", head.kind) and _fits(head, data):
        return head
    head = head.model_copy(update={"kind": _kind_of(_traits_of(data)) if problem == "auto" else problem})
    if _fits(head, data):
        return head
    if head.kind != "number":
        _refuse_doubtful_labels(head, problem, data)
    return head.model_copy(update={"labels": _new_labels(head, data)})


def _traits_of(data: Dataset) -> set[str]:
    return {each for part in data.parts for each in part.store.account.label_traits}


def _kind_of(traits: set[str]) -> Kind:
    return "labels" if "list" in traits else "number" if "fraction" in traits and "word" not in traits else "label"


def _label_counts(head: Head, data: Dataset) -> Counter[str]:
    counts: Counter[str] = Counter()
    for account in (part.store.account for part in data.parts):
        is_in_cells = head.kind == "labels" and "list" not in account.label_traits
        for label, count in account.labels.items():
            counts.update(dict.fromkeys(labels_in(label) if is_in_cells else [label], count))
    return counts


def _problem_with(head: Head, data: Dataset) -> str | None:
    traits = _traits_of(data)
    if "list" in traits and head.kind != "labels":
        return "Some records have a list of labels, and the model gives one answer."
    names = _label_counts(head, data)
    if head.kind == "number":
        words = [name for name in names if math.isnan(number_in(name))]
        return f"The model gives a number, and the data has {listed(words)}." if "word" in traits else None
    if "too_many" in traits:
        return f"The data has over {MOST_LABELS:,} labels. Check --columns label=NAME, or give --problem number."
    if others := sorted(names.keys() - {*head.labels}):
        hint = did_you_mean(others[0], head.labels)
        return f"The data has labels that the model does not learn or know: {listed(others)}.{hint}"
    return None


def _fits(head: Head, data: Dataset) -> bool:
    return not _problem_with(head, data) and bool(head.labels) == (head.kind != "number")


def _refuse_other_labels(head: Head, data: Dataset) -> None:
    if problem := _problem_with(head, data):
        raise RefusedError(problem)


def _refuse_doubtful_labels(head: Head, problem: Problem, data: Dataset) -> None:
    # On a scale that goes on to -2, -1 is a step like any other.
    is_scale = -2 in map(number_in, _label_counts(head, data))
    for part in data.parts:
        account = part.store.account
        for name, count in account.labels.items() if account.verbatim_hint else ():
            cause = f"{part.name} has the label {name!r:.60} in {counted(count)}"
            if number_in(name) == -1 and not is_scale:
                raise RefusedError(
                    f"{cause}, which often stands for no label. Remove those, or if it is a label, add "
                    f"{account.verbatim_hint}"
                )
            if problem == "auto" and head.kind == "label" and len(labels_in(name)) > 1:
                raise RefusedError(
                    f"{cause}, which may list several. If so, add --problem labels. If it is one name, add "
                    f"{account.verbatim_hint}"
                )


def _new_labels(head: Head, data: Dataset) -> list[str]:
    if head.kind == "number":
        return []
    counts = _label_counts(head, data)
    if len(counts) < 2:
        raise RefusedError(f"A classifier needs two labels or more, and the data has only {listed(list(counts))}.")
    are_numbers = not any(math.isnan(number_in(name)) for name in counts)
    labels = sorted(counts, key=number_in if are_numbers else str)
    if twins := _spelled_twice(labels, are_numbers):
        raise RefusedError(
            f"The data has the labels {listed(twins)}, which look like one. Spell each label in one way."
        )
    say(f"{counted(len(labels), 'label')}: {listed(labels)}.")
    if rare := [name for name in labels if counts[name] == 1]:
        warn(f"Only one record has each of the labels {listed(rare)}.")
    return labels


def _spelled_twice(labels: Sequence[str], are_numbers: bool) -> list[str]:
    by_meaning: dict[object, list[str]] = {}
    for name in labels:
        by_meaning.setdefault(number_in(name) if are_numbers else name.casefold(), []).append(name)
    return next((names for names in by_meaning.values() if len(names) > 1), [])
