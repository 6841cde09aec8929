"""The forms of example that a record can become: replies to learn, a pair to score, or a prompt to sample from."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Example, Question, Takes, TokenSequence
from tunefork._data.account import Event
from tunefork._data.images.processor import ImageProcessor
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.images import says_something, sources_of, text_only
from tunefork._data.schema.messages import plain_calls
from tunefork._data.schema.records import Conversation, Document, Pair, Prompt, Record, sides_of
from tunefork._data.store import Entry
from tunefork._data.templates.encoding import (
    Encoder,
    PairEncoder,
    cut,
    cut_scored,
    is_long,
    long_sequences,
    merge,
    scored_sequences,
)
from tunefork._data.templates.turns import Turn, TurnWriter, answered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Note = Callable[[Event], None]
Sides = list[list[TokenSequence]]
Written = Sequence[Turn] | Sequence[TokenSequence]
"""Texts to tokenise, or for a long conversation its tokens already."""


@dataclass(frozen=True)
class Options:
    max_length: int | None = None
    window: int | None = None
    """The length of the pieces that long plain text is split into."""
    skip_bad_rows: bool = False
    form: Takes = "replies"
    """Replies may be labelled or paired, so preview, sft, dpo and kto share their entries in the cache."""
    every_turn: bool = False
    """A conversation gives a prompt for each of its assistant's turns, and not only for the last."""
    has_head: bool = False
    """The model reads a text or a pair of texts, with no chat template."""
    prompts: tuple[str, str] = ("", "")
    """What an embedding model has before a query, and before a document."""
    random_negatives: tuple[int, int] = (0, 0)
    """For a reranker: how many a record without any negatives is given, and the seed of that draw."""


class Form(ABC):
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Collection[int],
        options: Options,
        processor: ImageProcessor | None = None,
    ) -> None:
        self.writer, self._encoder = TurnWriter(tokenizer, stop_ids, processor), Encoder(tokenizer, processor)
        self._tokenizer, self._options = tokenizer, options
        self.stop_ids: set[int] = set()
        """What the replies of the examples so far end with."""

    @abstractmethod
    def write(self, side: Document | Conversation) -> Written:
        """Empty if the side has nothing to use."""

    def check(self, record: Record) -> None:  # noqa: B027 (most have nothing more to refuse)
        """Raises `BadRecordError`, as `write` does."""

    @abstractmethod
    def encode(self, turns: Sequence[Turn]) -> list[TokenSequence]:
        """One sequence for each turn."""

    @abstractmethod
    def entries(self, record: Record, place: str, sides: Sides, note: Note) -> list[Entry]:
        """What is kept of a record. `note` is told of every loss."""


class Replies(Form):
    def write(self, side: Document | Conversation) -> Written:
        if isinstance(side, Conversation) and is_long(side):
            return list(long_sequences(side, self.writer, self._encoder))
        return self.writer.turns(side)

    def encode(self, turns: Sequence[Turn]) -> list[TokenSequence]:
        return self._encoder.sequences(turns)

    def entries(self, record: Record, place: str, sides: Sides, note: Note) -> list[Entry]:
        if not all(sides):
            note("empty")
            return []
        if isinstance(record, Document) and (window := self._options.window) and len(sides[0][0]) > window:
            note("windowed")
            self.stop_ids.add(int(sides[0][0].ids[-1]))
            return [Entry(Example(record.place.row, (piece,))) for piece in _windows(sides[0][0], window)]

        wholes = [merge(side) for side in sides]
        kept = [[short for each in side if (short := cut(each, self._options.max_length))] for side in wholes]
        if not all(kept):
            note("out_of_reach")
            return []
        if not (entries := _unless_alike(record, wholes, kept, note)):
            return []
        for each in (sequence for side in sides for sequence in side):
            self.stop_ids.update(each.ids[each.trained & ~np.append(each.trained[1:], False)].tolist())
        conversations = (side for side, _ in sides_of(record) if isinstance(side, Conversation))
        if any(len(answered(side)) < len(side.replies) for side in conversations):
            note("partly_empty")
        return entries


class WholePairs(Form):
    def write(self, side: Document | Conversation) -> Written:
        assert isinstance(side, Conversation)
        if sources_of(side.messages):
            raise RefusedError("A reward model cannot be trained on images. Use dpo, or add --columns images=none.")
        if not answered(side):
            return []
        return [self.writer.finished(side.messages, side.tools, side.plain_prompt, side.template_args)]

    def check(self, record: Record) -> None:
        _margin_of(record)

    def encode(self, turns: Sequence[Turn]) -> list[TokenSequence]:
        return scored_sequences(self._encoder, turns)

    def entries(self, record: Record, place: str, sides: Sides, note: Note) -> list[Entry]:
        assert isinstance(record, Pair)
        if not all(sides):
            note("empty")
            return []
        kept = [[cut_scored(whole, self._options.max_length)] for (whole,) in sides]
        return [
            Entry(replace(entry.example, margin=_margin_of(record)), entry.is_cut)
            for entry in _unless_alike(record, sides, kept, note)
        ]


class EncoderPairs(WholePairs):
    def write(self, side: Document | Conversation) -> Written:
        assert isinstance(side, Conversation)
        if sources_of(side.messages):
            raise RefusedError("An encoder cannot be trained on images. Add --columns images=none.")
        return [PairEncoder(self._tokenizer).of(side.messages)] if answered(side) else []


def _margin_of(record: Record) -> float:
    given = record.margin if isinstance(record, Pair) else None
    try:
        margin = math.nan if isinstance(given, bool) else float(given or 0)
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRecordError(f"the margin is {given!r:.60}, but must be a number, with a point for decimals.")
    return margin


class Prompts(Form):
    def write(self, side: Document | Conversation) -> list[Turn]:
        assert isinstance(side, Conversation)
        if not any(map(says_something, side.messages)):
            return []
        earlier = (replace(side, messages=side.messages[:index], prefill="") for index in self._earlier_turns(side))
        turns = list(map(self.writer.asking, (*earlier, side)))
        self.stop_ids.add(turns[-1].stop_id)
        return turns

    def _earlier_turns(self, side: Conversation) -> list[int]:
        """The indices of the assistant's messages that answer something."""
        roles = [message["role"] for message in side.messages] if self._options.every_turn else []
        return [n for n, role in enumerate(roles) if n and role == "assistant" and roles[n - 1] in ("user", "tool")]

    def encode(self, turns: Sequence[Turn]) -> list[TokenSequence]:
        prompts = map(self._encoder.as_array, turns, self._encoder.prompts(turns))
        return [TokenSequence(ids, np.zeros(len(ids), bool)) for ids in prompts]

    def entries(self, record: Record, place: str, sides: Sides, note: Note) -> list[Entry]:
        assert isinstance(record, Prompt)
        if not sides[0]:
            note("no_prompt")
            return []
        if self._options.max_length and len(sides[0][-1]) > self._options.max_length:
            note("long_prompt")
            return []
        asked = replace(record.conversation, messages=list(map(text_only, record.conversation.messages)))
        prompt = asked.messages if record.text is None else record.text
        if asked.prefill:
            prompt = [*asked.messages, {"role": "assistant", "content": asked.prefill}]
        rest = asked.tools, asked.plain_prompt, asked.prefill, record.tool_calls, asked.template_args
        last = Question(prompt, asked.messages, record.answer, record.columns, place, *rest)
        questions = [*(_at_turn(last, index) for index in self._earlier_turns(asked)), last]
        return [
            Entry(Example(record.place.row, (sequence,), question=each), answer_tokens=self._length_of_answer(each))
            for sequence, each in zip(sides[0], questions, strict=True)
        ]

    def _length_of_answer(self, question: Question) -> int:
        text = (question.answer or "") + (json.dumps(question.tool_calls) if question.tool_calls else "")
        return len(self._tokenizer.encode(text, add_special_tokens=False, verbose=False)) if text else 0


def _at_turn(last: Question, index: int) -> Question:
    """The question that the message at `index` answers."""
    history, reply = last.messages[:index], last.messages[index]
    return replace(
        last,
        prompt=history,
        messages=history,
        answer=reply["content"] or None,
        tool_calls=plain_calls(reply["tool_calls"]) if reply.get("tool_calls") else None,
        place=f"{last.place}, message {index + 1}",
        prefill="",
        is_earlier_turn=True,
    )


FORMS: dict[str, type[Form]] = {"replies": Replies, "whole_pairs": WholePairs, "prompts": Prompts}


def _unless_alike(record: Record, wholes: Sides, kept: Sides, note: Note) -> list[Entry]:
    """The one entry of what is `kept`, unless it is a pair that has no difference to learn from."""
    if isinstance(record, Pair) and _are_alike(*kept):
        note("alike" if _are_alike(*wholes) else "alike_once_cut")
        return []
    sequences = tuple(sequence for side in kept for sequence in side)
    is_cut = sum(map(len, sequences)) < sum(len(sequence) for side in wholes for sequence in side)
    if is_cut:
        note("cut")
    labels = [label for (_, label), side in zip(sides_of(record), kept, strict=True) for _ in side if label is not None]
    return [Entry(Example(record.place.row, sequences, tuple(labels)), is_cut)]


def _are_alike(chosen: list[TokenSequence], rejected: list[TokenSequence]) -> bool:
    return [each.ids.tobytes() for each in chosen] == [each.ids.tobytes() for each in rejected]


def _windows(sequence: TokenSequence, length: int) -> Iterator[TokenSequence]:
    """A window's first token cannot be a target, so it is the last token of the window before."""
    for start in range(0, len(sequence) - 1, length - 1):
        trained = sequence.trained[start : start + length].copy()
        trained[0] = False
        if trained.any():
            yield TokenSequence(sequence.ids[start : start + length], trained)
