"""Choosing the `Head` that a job trains or uses, from its method, its model and its data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tunefork._config import DataSettings
from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._core.heads import Head, Kind, labels_in
from tunefork._core.sequences import TEXT_TAKES, Takes
from tunefork._core.terminal import say, warn
from tunefork._data import Dataset, Options
from tunefork._data.account import MOST_LABELS, counted
from tunefork._data.schema.columns import listed
from tunefork._data.schema.texts import number_in
from tunefork._models.head_files import ENCODERS, is_encoder
from tunefork._objectives.rerank import RerankSettings

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource

_FITTING = {"classes": "classify", "queries": "embed", "relevance": "rerank", "whole_pairs": "reward"}


def refuse_unfit_model(name: str, source: "ModelSource", takes: Takes | None) -> None:
    """For a job that needs a language model, or a decoder's reward model."""
    if takes in TEXT_TAKES:
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        family, is_decoder = source.config.model_type, getattr(source.config, "is_decoder", False)
        if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and family not in ENCODERS and not is_decoder:
            raise RefusedError(f"{name} is a {family} encoder. Use a decoder, or one of {', '.join(ENCODERS)}.")
    if takes in TEXT_TAKES or (takes in ("whole_pairs", None) and source.is_reward_model):
        return
    if takes == "whole_pairs" and is_encoder(source.config):
        return
    if head := source.head:
        raise RefusedError(
            f"{name} is {head.name}, which writes no text. "
            f"Use it with eval or predict, or train it with {_FITTING[head.takes]}."
        )
    if is_encoder(source.config):
        raise RefusedError(
            f"{name} is an encoder, which writes no text. Train it with classify, embed, rerank or reward, or use a "
            "causal language model."
        )


def with_head(source: "ModelSource", settings: DataSettings, takes: Takes) -> "ModelSource":
    """With all of the head that is known before the data has been read."""
    if (settings.max_length or 0) > (source.context_length or math.inf):
        raise RefusedError(f"--max-length cannot be over the {source.context_length:,} tokens that the model takes.")
    saved = source.saved_head if source.saved_head and source.saved_head.takes == takes else None
    found: dict[str, Any] = {"max_length": settings.max_length or (saved and saved.max_length) or source.context_length}
    if takes == "queries":
        head = saved or Head(kind="vector", pooling="mean" if is_encoder(source.config) else "lasttoken")
        given = {role: getattr(settings, f"{role}_prompt", None) for role in ("query", "document")}
        found["prompts"] = head.prompts | {role: text for role, text in given.items() if text is not None}
        found |= {"pooling": pooling} if (pooling := getattr(settings, "pooling", "auto")) != "auto" else {}
        width = source.config.get_text_config().hidden_size
        if max(getattr(settings, "matryoshka", None) or [0]) > width:
            raise RefusedError(f"--matryoshka takes sizes up to the embedding's {width:,} dimensions.")
    elif takes == "classes":
        head = saved or Head(kind="label")
    else:
        head = Head(kind="relevance" if takes == "relevance" else "reward", takes_pairs=True)
    return replace(source, head=head.model_copy(update=found))


def options_for(head: Head, settings: Any) -> Options:
    negatives = getattr(settings, "random_negatives", RerankSettings.model_fields["random_negatives"].default)
    return Options(
        head.max_length,
        skip_bad_rows=settings.skip_bad_rows,
        form=head.takes,
        has_head=True,
        prompts=(head.prompt_for("query"), head.prompt_for("document")),
        # Not the run's seed, so that the points of a sweep and a later eval all rank the same candidates.
        random_negatives=(negatives, 0) if head.kind == "relevance" else (0, 0),
    )


def with_labels(
    source: "ModelSource", settings: DataSettings, data: Dataset, held_out: Dataset | None
) -> "ModelSource":
    """A classifier keeps its labels if the data has no others. Only training, with its `problem`, changes them."""
    head, problem = source.head, getattr(settings, "problem", None)
    assert head
    if head.takes == "classes":
        traits = {each for part in data.parts for each in part.store.account.label_traits}
        shapes = {each for part in (held_out.parts if held_out else ()) for each in part.store.account.label_traits}
        if {"pair", "single"} <= traits | shapes:
            raise RefusedError("Some of the data has pairs of texts, and some single texts. Give one kind.")
        is_own = bool(source.saved_head and source.saved_head.takes == "classes")
        if is_own and source.record and not problem and head.takes_pairs != ("pair" in traits):
            raise RefusedError(
                f"The model was trained on {'pairs of' if head.takes_pairs else 'single'} texts, and the data has the "
                "other kind. Check --columns."
            )
        kind = head.kind if is_own and problem in (None, "auto") and (not problem or _fits(head, data)) else None
        kind = kind or (_kind_of(traits) if problem in (None, "auto") else problem)
        head = head.model_copy(update={"kind": kind, "takes_pairs": "pair" in traits})
        if not is_own or (problem and not _fits(head, data)):
            head = head.model_copy(update={"labels": _new_labels(head, data)})
        for each in filter(None, (data, held_out)):
            _refuse_other_labels(head, each)
    if source.adapter and source.saved_head and not head.has_outputs_of(source.saved_head):
        raise RefusedError(
            f"The adapter in {source.adapter} has another head or other labels. "
            "Begin a new run on its `tunefork export`."
        )
    return replace(source, head=head)


def _kind_of(traits: set[Any]) -> Kind:
    return "labels" if "list" in traits else "number" if "fraction" in traits and "word" not in traits else "label"


def _label_counts(head: Head, data: Dataset) -> Counter[str]:
    counts: Counter[str] = Counter()
    for account in (part.store.account for part in data.parts):
        is_in_cells = head.kind == "labels" and "list" not in account.label_traits
        for label, count in account.labels.items():
            counts.update(dict.fromkeys(labels_in(label) if is_in_cells else [label], count))
    return counts


def _problem_with(head: Head, data: Dataset) -> str | None:
    traits = {each for part in data.parts for each in part.store.account.label_traits}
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
    if {"-1", "0", "1"} <= counts.keys() and "-2" not in counts:
        warn(f"-1 is trained as a label, in {counted(counts['-1'])}. If it stands for no label, remove those.")
    joined = (name for name in labels if len(parts := labels_in(name)) > 1 and counts.keys() >= {*parts})
    if head.kind == "label" and (name := next(joined, None)):
        warn(f"{name!r} is trained as one label. If it lists several, give --problem labels.")
    if rare := [name for name in labels if counts[name] == 1]:
        warn(f"Only one record has each of the labels {listed(rare)}.")
    return labels


def _spelled_twice(labels: Sequence[str], are_numbers: bool) -> list[str]:
    by_meaning: dict[object, list[str]] = {}
    for name in labels:
        by_meaning.setdefault(number_in(name) if are_numbers else name.casefold(), []).append(name)
    return next((names for names in by_meaning.values() if len(names) > 1), [])
