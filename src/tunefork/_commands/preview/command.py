"""Showing what would be trained."""

import json
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.text import Text

from tunefork._commands.common.inputs import Inputs, read_inputs
from tunefork._commands.common.readings import inherit_reading
from tunefork._commands.preview.settings import PreviewSettings
from tunefork._commands.preview.summary import sum_up
from tunefork._config import DataSettings
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Example, Image, Question, Takes, TokenSequence
from tunefork._core.terminal import fit_for_stdout, say, stdout
from tunefork._data import Dataset
from tunefork._data.images.processor import ImageProcessor
from tunefork._data.schema.columns import listed
from tunefork._generation.tools.toolbox import open_toolbox, schemas_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_ROWS = 5
_OPEN, _CLOSE = "⟦", "⟧"


def preview_sequences(settings: DataSettings, takes: Takes | None = None) -> list[dict[str, Any]]:
    """Every sequence as `{"row", "ids", "trained"}`, with any `"label"`, `"images"` or prompt's `"answer"`."""
    return list(_sequence_lines(_read(settings, takes), None))


def run_preview(settings: DataSettings, takes: Takes | None, as_json: bool, rows: int | None) -> None:
    """Print the first `rows` records: by default all of them as JSON, or a few as text. Then sum up."""
    if rows is not None and rows < 1:
        raise RefusedError(f"--rows cannot be {rows}: it must be at least 1.")
    inputs = _read(settings, takes)
    if as_json:
        for line in _sequence_lines(inputs, rows):
            print(json.dumps(line))
        say(sum_up(inputs, settings))
    else:
        print_preview(inputs.dataset, inputs.source.tokenizer, rows or _DEFAULT_ROWS, inputs.source.processor)
        stdout.print(fit_for_stdout(sum_up(inputs, settings)))


def _read(settings: DataSettings, takes: Takes | None) -> Inputs:
    new_tokens = settings.max_new_tokens if takes == "prompts" and isinstance(settings, PreviewSettings) else 0
    return read_inputs(inherit_reading(settings, takes), takes, new_tokens, tools=schemas_of(open_toolbox(settings)))


def print_preview(
    dataset: Dataset, tokenizer: "PreTrainedTokenizerBase", rows: int, processor: ImageProcessor | None = None
) -> None:
    has_colour = stdout.color_system is not None and not stdout.no_color
    # Not every encoding that a pipe may have can write the brackets.
    marks = (_OPEN, _CLOSE) if stdout.encoding.startswith("utf") else ("[[", "]]")
    subject = "The score is read at tokens that" if dataset.form == "whole_pairs" else "Trained tokens"
    if dataset.form != "prompts":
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
                if is_trained:
                    shown.append(text if has_colour else text.join(marks), style="green")
                else:
                    shown.append(text, style="dim")
            stdout.print(shown, end="\n\n")
        if example.question:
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


def _sequence_lines(inputs: Inputs, rows: int | None) -> Iterator[dict[str, Any]]:
    dataset, processor = inputs.dataset, inputs.source.processor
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
