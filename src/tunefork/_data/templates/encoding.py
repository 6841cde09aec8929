"""Turning the texts of a conversation into token sequences, to train on or for a reward model to score."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, TokenSequence
from tunefork._data.images.processor import ImageProcessor
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.images import sources_of
from tunefork._data.schema.messages import SYSTEM_ROLES, Message
from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.markers import BREAK
from tunefork._data.templates.rendering import QUESTION, ChatTemplateError, Tools
from tunefork._data.templates.turns import Turn, TurnWriter, answered

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Text to tokenise a reply behind, so that it is not taken for the start of a text, where SentencePiece adds a space.
_ANCHORS = ("\n", "\N{SECTION SIGN}", "0")
_FEW_TEXTS = 2


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", processor: ImageProcessor | None = None) -> None:
        self._tokenizer, self._processor = tokenizer, processor

    def sequences(self, turns: Sequence[Turn]) -> list[TokenSequence]:
        """One sequence for each turn. The prompt's ids are those it has alone, as when the model is asked."""
        prompts = self._encode_turns(turns, [turn.to_encode[0] for turn in turns])
        wholes = self._encode_turns(turns, ["".join(turn.to_encode) for turn in turns])
        return [self._sequence(*parts) for parts in zip(turns, prompts, wholes, strict=True)]

    def prompts(self, turns: Sequence[Turn]) -> list[list[int]]:
        """The ids that `sequences` puts before each reply."""
        encoded = self._encode_turns(turns, [turn.to_encode[0] for turn in turns])
        return [
            ids if turn.is_templated or _starts_with(ids, self._opening_ids) else self._opening_ids + ids
            for turn, ids in zip(turns, encoded, strict=True)
        ]

    def _sequence(self, turn: Turn, prompt: list[int], whole: list[int]) -> TokenSequence:
        if _starts_with(whole, prompt):
            reply = whole[len(prompt) :]
        else:
            reply = self._following(turn.quoting[1].split(BREAK) if turn.quoting else [turn.reply])
        if not turn.is_templated and not _starts_with(whole, self._opening_ids):
            prompt = self._opening_ids + prompt
        ids = self.as_array(turn, [*prompt, *reply, turn.stop_id])
        return TokenSequence(ids, np.arange(len(ids)) >= max(len(prompt), 1))

    def as_array(self, turn: Turn, ids: list[int]) -> NDArray[np.int32]:
        """With each image's own id at its tokens."""
        if not (turn.images and self._processor):
            return np.array(ids, dtype=np.int32)
        own = np.repeat([image.id for image in turn.images], [image.tokens for image in turn.images])
        array: NDArray[Any] = np.array(ids, dtype=np.int64)
        array[np.flatnonzero(array == self._processor.token_id)[: len(own)]] = own
        return array

    def continuation(self, reply: str, behind: str = "") -> list[int]:
        """The ids of a text that follows other tokens, and must not fuse with the last of them."""
        for anchor in filter(None, (behind, *_ANCHORS)):
            alone, joined = self._encode([anchor, anchor + reply])
            if _starts_with(joined, alone):
                return joined[len(alone) :]
        return self._encode([reply])[0]

    def _encode_turns(self, turns: Sequence[Turn], texts: list[str]) -> list[list[int]]:
        pieces = [text.split(BREAK) if turn.quoting else [text] for turn, text in zip(turns, texts, strict=True)]
        starts = self._encode([first for first, *_ in pieces])
        return [ids + self._following(rest) if rest else ids for ids, (_, *rest) in zip(starts, pieces, strict=True)]

    def _following(self, pieces: list[str]) -> list[int]:
        return [token for piece in pieces for token in self.continuation(piece)]

    @cached_property
    def _opening_ids(self) -> list[int]:
        """What the tokenizer puts before a text: BOS, or nothing."""
        marked = self._tokenizer("a", return_special_tokens_mask=True)
        return marked["input_ids"][: marked["special_tokens_mask"].index(0)]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        if len(texts) > _FEW_TEXTS and (backend := getattr(self._tokenizer, "backend_tokenizer", None)):
            # The wrapper's offsets and bookkeeping cost more than the ids. A call to it first undoes any padding or
            # truncation that an earlier call left set on the backend.
            self._encode([""])
            return [encoded.ids for encoded in backend.encode_batch_fast(texts, add_special_tokens=False)]
        # Not verbose: texts over the model's length are cut and reported later.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def merge(sequences: Iterable[TokenSequence]) -> list[TokenSequence]:
    """Join each reply's sequence with the one before, where that one is the start of its prompt."""
    merged: list[TokenSequence] = []
    for sequence in sequences:
        if merged and continues(sequence, merged[-1]):
            earlier = merged.pop().trained
            sequence = TokenSequence(sequence.ids, np.concatenate([earlier, sequence.trained[len(earlier) :]]))
        merged.append(sequence)
    return merged


def cut(sequence: TokenSequence, max_length: int | None) -> TokenSequence | None:
    """The sequence through its last target within `max_length`; None if there is no such target."""
    targets = np.flatnonzero(sequence.trained[:max_length])
    if len(targets) == 0:
        return None
    end = targets[-1] + 1
    # Copies, since a view would keep all of a long record in memory.
    return TokenSequence(sequence.ids[:end].copy(), sequence.trained[:end].copy())


def continues(later: TokenSequence, earlier: TokenSequence) -> bool:
    return np.array_equal(later.ids[: len(earlier)], earlier.ids) and not later.trained[: len(earlier)].any()


def _starts_with(ids: list[int], start: list[int]) -> bool:
    return ids[: len(start)] == start


_MIN_REPLIES, _REPLIES_IN_EXCERPT, _EXCERPTS_AT_ONCE = 12, 3, 128


def is_long(record: Document | Conversation) -> bool:
    if isinstance(record, Document) or len(record.replies) < _MIN_REPLIES:
        return False
    return not record.prefill and not sources_of(record.messages)


def long_sequences(record: Conversation, writer: TurnWriter, encoder: Encoder) -> Iterator[TokenSequence]:
    """After `merge`, the sequences equal those of `writer.turns(record)`, but they take linear time.

    Rendering each reply under its whole prompt is quadratic. So the tokens that each reply adds are learned from short
    excerpts, and their sum is used only if it equals the real rendering, token for token.
    """

    def encode(messages: list[Message], replies: list[int]) -> list[TokenSequence]:
        return encoder.sequences(writer.turns(replace(record, messages=messages, replies=replies)))

    if not (replies := answered(record)):
        return
    encode(record.messages, [])  # The template may have to be extended for the whole.
    # Replies that go on from each other, and what each but the first adds.
    chains: list[tuple[list[int], list[TokenSequence]]] = [([replies[0]], [])]
    try:
        for index, earlier, later in _neighbours(record, replies, writer, encoder):
            if continues(later, earlier):
                chains[-1][0].append(index)
                chains[-1][1].append(TokenSequence(later.ids[len(earlier) :], later.trained[len(earlier) :]))
            else:
                chains.append(([index], []))
    except BadRecordError:
        # The template may object to the excerpt alone.
        chains = [([index], []) for index in replies]
    for indices, additions in chains:
        parts = encode(record.messages, indices[:1]) + additions
        ids = np.concatenate([part.ids for part in parts])
        if not additions or np.array_equal(ids, encode(record.messages, indices[-1:])[0].ids):
            yield TokenSequence(ids, np.concatenate([part.trained for part in parts]))
        else:
            yield from encode(record.messages, indices)


def _neighbours(
    record: Conversation, replies: list[int], writer: TurnWriter, encoder: Encoder
) -> Iterator[tuple[int, TokenSequence, TokenSequence]]:
    """Each reply but the first, with the sequences that an excerpt gives the reply before and itself."""
    groups = [replies[at : at + _REPLIES_IN_EXCERPT + 1] for at in range(0, len(replies) - 1, _REPLIES_IN_EXCERPT)]
    for start in range(0, len(groups), _EXCERPTS_AT_ONCE):
        some, turns = groups[start : start + _EXCERPTS_AT_ONCE], []
        for group in some:
            messages = [QUESTION, *record.messages[group[0] : group[-1] + 1]]
            turns += writer.turns(replace(record, messages=messages, replies=[at - group[0] + 1 for at in group]))
        sequences = iter(encoder.sequences(turns))
        for group in some:
            for index, pair in zip(group[1:], pairwise(islice(sequences, len(group))), strict=True):
                yield index, *pair


class ScoringEncoder:
    """Gives the ids of `apply_chat_template`, or without a template those of the prompt, the reply and EOS."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Collection[int],
        system: Message | None = None,
        tools: Tools = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        """The last three are the defaults that the reward model was trained with."""
        self._writer, self._encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
        self._system, self._tools, self._template_args = system, tools, template_args

    def __call__(self, question: Question, completion: str) -> TokenSequence:
        """`completion` is without its stop token. The one target is the last token, where the score is read."""
        return scored_sequences(self._encoder, [self._finished(question, completion)])[0]

    def check(self, questions: Sequence[Question]) -> None:
        """Refuse a question that could not be read whatever its reply."""
        for question in questions:
            self._finished(question, "Yes.")

    def _finished(self, question: Question, completion: str) -> Turn:
        messages = [*question.messages, {"role": "assistant", "content": question.prefill + completion}]
        if self._system and not any(message["role"] in SYSTEM_ROLES for message in messages):
            messages.insert(0, self._system)
        try:
            return self._writer.finished(
                messages, question.tools or self._tools, question.plain_prompt, self._template_args
            )
        except BadRecordError as error:
            # The bare flag would give the policy a template, not the reward model.
            option = "`tunefork reward --chat-template FILE`"
            cause = error.explain(option=option) if isinstance(error, ChatTemplateError) else error
            raise RefusedError(f"The reward model cannot read {question.place}: {cause}") from None


class PairEncoder:
    """For a reward model that reads a pair of texts, as an encoder does: all that was said, and the reply."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def __call__(self, question: Question, completion: str) -> TokenSequence:
        return self.of([*question.messages, {"content": question.prefill + completion}])

    def of(self, messages: Sequence[Message]) -> TokenSequence:
        *said, reply = (f"{each['content']}{each.get('tool_calls') or ''}" for each in messages)
        return _scored(self._tokenizer([("\n".join(said), reply)], verbose=False)["input_ids"][0])

    def check(self, questions: Sequence[Question]) -> None:
        """It can read any."""


def scored_sequences(encoder: Encoder, finished: Sequence[Turn]) -> list[TokenSequence]:
    # A template has written its own ending.
    endings = [[] if turn.is_templated else [turn.stop_id] for turn in finished]
    return [_scored(ids + ending) for ids, ending in zip(encoder.prompts(finished), endings, strict=True)]


def cut_scored(sequence: TokenSequence, max_length: int | None) -> TokenSequence:
    return _scored(sequence.ids[:max_length].tolist()) if max_length and len(sequence) > max_length else sequence


def _scored(ids: list[int]) -> TokenSequence:
    return TokenSequence(np.array(ids, dtype=np.int32), np.arange(len(ids)) == len(ids) - 1)
