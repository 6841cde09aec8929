"""`preview`: the tokens that would be trained, and the data summed up in a few lines."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from rich.text import Text

from tunefork._config import DataSettings, TrainSettings
from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.errors import RefusedError
from tunefork._core.forest import count_nodes
from tunefork._core.phases import phase
from tunefork._core.sequences import TEXT_TAKES, Example, Image, Question, Takes, TokenSequence
from tunefork._core.terminal import fit_for_stdout, say, stdout, warn
from tunefork._data import Dataset
from tunefork._data.account import counted
from tunefork._data.images.processor import ImageProcessor
from tunefork._data.schema.columns import listed
from tunefork._data.sources import lacks_reply
from tunefork._generation.settings import RolloutSettings
from tunefork._job.job import open_job
from tunefork._job.objects import with_objects_named
from tunefork._job.tokenised import TokenisedJob, tokenise
from tunefork._objectives.head_settings import DeclaresHead, Problem, WantedHead
from tunefork._objectives.methods import METHODS, find_method, training_options
from tunefork._runs.folder import open_config
from tunefork._training.schedule import Schedule

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_ROWS = 5
_OPEN, _CLOSE = "⟦", "⟧"


class _LabelSettings(DeclaresHead):
    """With --method classify"""

    problem: Problem = "auto"
    """What a record has: one label, several labels or a number."""

    @property
    def wanted_head(self) -> WantedHead:
        return WantedHead(problem=self.problem)


class PreviewSettings(_LabelSettings, DataSettings):
    """With --method grpo or ppo"""

    max_new_tokens: int = Field(RolloutSettings.model_fields["max_new_tokens"].default, ge=1)
    """A prompt must leave room for this many tokens."""


@with_keywords_of(PreviewSettings)
def preview(*, method: str | None = None, config: FilePath | None = None, **settings: Any) -> list[dict[str, Any]]:
    """Show what would be trained, by `method` if one is named.

    Takes the data options as keywords, and returns `{"row", "ids", "trained"}` for each sequence,
    with `"label"` where the data has pairs or labels.
    """
    parsed = read_settings(PreviewSettings, with_objects_named(settings), open_config(config), training_options())
    return list(_sequence_lines(_read(parsed, find_method(method).takes if method else None), None))


def main(as_json: bool, method: str | None, rows: int | None, config: str | None, **given: Any) -> int:
    """Show which tokens would be trained."""
    settings = read_settings(PreviewSettings, given, open_config(config), training_options())
    if rows is not None and rows < 1:
        raise RefusedError(f"--rows cannot be {rows}: it must be at least 1.")
    job = _read(settings, METHODS[method].takes if method else None)
    if as_json:
        for line in _sequence_lines(job, rows):
            print(json.dumps(line))
        say(sum_up(job, settings))
    else:
        print_preview(job.data, job.source.tokenizer, rows or _DEFAULT_ROWS, job.source.processor)
        stdout.print(fit_for_stdout(sum_up(job, settings)))
    return 0


@phase("starting")
def _read(settings: PreviewSettings, takes: Takes | None) -> TokenisedJob[PreviewSettings]:
    job = open_job(settings, takes, loads_weights=False)
    if not takes and (unanswered := [each for each in job.data_sources if all(map(lacks_reply, each.records()))]):
        warn(
            f"{unanswered[0].name} has no replies, so the data is read as grpo and ppo read it. "
            "If a column holds replies, name it with --columns completion=NAME."
        )
        takes = "prompts"
    return tokenise(job, takes, settings.max_new_tokens)


def print_preview(
    dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", rows: int, processor: ImageProcessor | None = None
) -> None:
    has_colour = stdout.color_system is not None and not stdout.no_color
    # Not every encoding that a pipe may have can write the brackets.
    marks = (_OPEN, _CLOSE) if stdout.encoding.startswith("utf") else ("[[", "]]")
    subject = "The score is read at tokens that" if dataset.form == "whole_pairs" else "Trained tokens"
    if dataset.form not in ("prompts", *TEXT_TAKES):
        say(f"{subject} are green." if has_colour else f"{subject} stand between {marks[0]} and {marks[1]}.")
    for example in islice(dataset, min(rows, len(dataset))):
        for number, sequence in enumerate(example.sequences, 1):
            part = f", sequence {number} of {len(example.sequences)}" if len(example.sequences) > 1 else ""
            title = f"row {example.row}{part}{_verdict(example, number - 1)}"
            use = f", {sequence.target_count} trained" if dataset.form == "replies" else ""
            stdout.print(f"--- {title}: {len(sequence)} tokens{use}", style="bold")
            if processor and (images := list(processor.within(sequence.ids))):
                for each in map(_describe, images):
                    size = f"{each['width']} x {each['height']} pixels, {each['tokens']:,} tokens"
                    stdout.print(Text(fit_for_stdout(f"image {each['file'] or 'in the data'}: {size}")))
                # One token stands for each run of an image's.
                kept = (sequence.ids >= 0) | (np.diff(sequence.ids, prepend=0) != 0)
                sequence = TokenSequence(processor.token_ids(sequence.ids[kept]), sequence.trained[kept])
            shown = Text()
            for text, is_trained in _stretches(sequence, tokenizer):
                text = fit_for_stdout(text)
                if dataset.form in TEXT_TAKES:
                    shown.append(text)
                elif is_trained:
                    shown.append(text if has_colour else text.join(marks), style="green")
                else:
                    shown.append(text, style="dim")
            stdout.print(shown, end="\n\n")
        if example.question and dataset.form in TEXT_TAKES:
            label = example.question.columns["label"]
            stdout.print(Text(fit_for_stdout("" if label is None else f"The label is {label!r}\n")))
        elif example.question:
            stdout.print(Text(fit_for_stdout(_for_rewards(example.question))), end="\n\n")


def _for_rewards(question: Question) -> str:
    answer = "no answer" if question.answer is None else f"the answer {question.answer!r}"
    return f"Rewards get {answer}" + (f", and the columns {listed(list(question.columns))}" if question.columns else "")


def _verdict(example: Example, index: int) -> str:
    if not example.labels:
        return ""
    is_pair = len(set(example.labels)) == 2
    bad, good = ("rejected", "chosen") if is_pair else ("bad", "good")
    return f" ({good if example.labels[index] else bad})"


def _describe(image: Image) -> dict[str, Any]:
    file = None if isinstance(image.source, bytes) else str(image.source)
    return {"file": file, "width": image.width, "height": image.height, "tokens": image.tokens}


def _sequence_lines(job: TokenisedJob[PreviewSettings], rows: int | None) -> Iterator[dict[str, Any]]:
    dataset, processor = job.data, job.source.processor
    for example in islice(dataset, min(rows or len(dataset), len(dataset))):
        for index, sequence in enumerate(example.sequences):
            extra: dict[str, Any] = {"label": example.labels[index]} if example.labels else {}
            if example.question and example.question.answer is not None:
                extra["answer"] = example.question.answer
            ids = sequence.ids
            if processor and (images := list(processor.within(ids))):
                ids, extra["images"] = processor.token_ids(ids), list(map(_describe, images))
            yield {"row": example.row, "ids": ids.tolist(), "trained": sequence.trained.tolist(), **extra}


def _stretches(sequence: TokenSequence, tokenizer: "PreTrainedTokenizerBase") -> Iterator[tuple[str, bool]]:
    """The sequence's text, divided where training starts or stops."""

    def decode(end: int) -> str:
        return tokenizer.decode(sequence.ids[:end].tolist(), clean_up_tokenization_spaces=False)

    # Always decoded from the start: a stretch alone could lose its first space or begin inside a character.
    text, shown_to = decode(len(sequence)), 0
    for end in [*(np.flatnonzero(np.diff(sequence.trained)) + 1), len(sequence)]:
        reach = max(shown_to, len(commonprefix([text, decode(end)])))  # noqa: RUF071 (these are not paths)
        yield text[shown_to:reach], bool(sequence.trained[end - 1])
        shown_to = reach


_PERCENTILES = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}
_EXAMPLES_SAMPLED = 4096
_ROWS_SHOWN = 5


def sum_up(job: TokenisedJob[PreviewSettings], settings: DataSettings) -> str:
    dataset, counts = job.data, job.data.counts
    lengths = np.percentile(dataset.column("longest"), list(_PERCENTILES.values()), method="inverted_cdf")
    trained = f"{counts.trained_tokens / counts.tokens:.1%} of {counted(counts.tokens, 'token')}"
    topics = {
        "records": [f"{counts.rows:,} read, {counts.kept:,} kept; {counted(counts.examples, 'example')} an epoch"],
        "of which": list(_fates(dataset)),
        "sources": list(_sources(dataset)) if len(dataset.parts) > 1 or settings.weights else [],
        "lengths": [", ".join(f"{name} {length:,}" for name, length in zip(_PERCENTILES, lengths, strict=True))],
        "images": [_images(dataset.images["tokens"])] if len(dataset.images) else [],
        "trained": [trained] if dataset.form == "replies" else [],
        "duplicates": [_duplicates(dataset)],
        "sharing": [_sharing(dataset, settings)],
    }
    return "\n".join(
        f"{'' if number else topic:<12}{line}" for topic, lines in topics.items() for number, line in enumerate(lines)
    )


def _images(tokens: NDArray[Any]) -> str:
    return f"{len(tokens):,} distinct, of {tokens.min():,} to {tokens.max():,} tokens (--image-size)"


def _fates(dataset: Dataset) -> Iterator[str]:
    fates: Counter[str] = Counter()
    for part in dataset.parts:
        fates.update({cause: found.count for cause, found in part.store.account.causes()})
    fates["skipped as bad (--skip-bad-rows)"] = dataset.counts.skipped
    fates["held out (--eval-share, or with a prompt of --eval-data)"] = dataset.counts.held_out
    fates["left out by a weight (--weights)"] = dataset.counts.left_out
    return (f"{count:,} {fate}" for fate, count in fates.items() if count)


def _sources(dataset: Dataset) -> Iterator[str]:
    for part in dataset.parts:
        counts = part.counts
        if dataset.form == "replies":
            share = f"{counts.trained_tokens / dataset.counts.trained_tokens:.1%} of the trained tokens"
        else:
            share = f"{counts.examples / len(dataset):.1%} of the examples"
        yield f"{part.name}, weight {part.weight:g}: {counts.kept:,} of {counted(counts.rows)}, {share}"


def _duplicates(dataset: Dataset) -> str:
    rows, digests = _without_repeats(dataset, "digest")
    is_duplicate = np.ones(len(rows), dtype=bool)
    is_duplicate[np.unique(digests, return_index=True)[1]] = False
    if not is_duplicate.any():
        return "none"
    return f"{counted(int(is_duplicate.sum()), 'example')} the same as an earlier one{_first_few(rows[is_duplicate])}"


def _sharing(dataset: Dataset, settings: DataSettings) -> str:
    schedule = Schedule(TrainSettings.model_construct(**dict(settings)), len(dataset))
    steps = schedule.steps_per_epoch
    sampled = min(steps, max(1, _EXAMPLES_SAMPLED // settings.batch_size))
    tokens = nodes = 0
    for number in range(sampled):
        indices = schedule.rows(1 + number * steps // sampled)
        sequences = [sequence for index in indices for sequence in dataset[index].sequences]
        tokens += sum(map(len, sequences))
        nodes += count_nodes(sequences)
    sample = f", in a sample of {sampled:,} of the {steps:,} steps" if sampled < steps else ""
    return (
        f"{tokens - nodes:,} of {counted(tokens, 'token')} saved ({tokens / nodes:.2f}x) "
        f"at {counted(settings.batch_size)} a step{sample}"
    )


def _without_repeats(dataset: Dataset, column: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """The rows and a column of the examples, each once, however often a weight repeats it."""
    taken = [(part, part.store.examples[np.unique(part.taken)]) for part in dataset.parts]
    rows = np.concatenate([part.first_row + examples["row"] for part, examples in taken])
    return rows, np.concatenate([examples[column] for _, examples in taken])


def _first_few(rows: NDArray[Any]) -> str:
    distinct = np.unique(rows)
    shown = ", ".join(map(str, distinct[:_ROWS_SHOWN])) + (", ..." if len(distinct) > _ROWS_SHOWN else "")
    return f" (row{'s' if len(distinct) > 1 else ''} {shown})" if shown else ""
