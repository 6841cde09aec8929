"""Turns as token sequences."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tunefork._core.sequences import TokenSequence
from tunefork._data.images.processor import ImageProcessor
from tunefork._data.templates.turns import Turn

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
        prompts = self._encode([turn.prompt for turn in turns])
        wholes = self._encode([turn.prompt + turn.reply for turn in turns])
        return [self._sequence(*parts) for parts in zip(turns, prompts, wholes, strict=True)]

    def prompts(self, turns: Sequence[Turn]) -> list[list[int]]:
        """The ids that `sequences` puts before each reply."""
        return [
            ids if turn.is_templated or _starts_with(ids, self._opening_ids) else self._opening_ids + ids
            for turn, ids in zip(turns, self._encode([turn.prompt for turn in turns]), strict=True)
        ]

    def _sequence(self, turn: Turn, prompt: list[int], whole: list[int]) -> TokenSequence:
        reply = whole[len(prompt) :] if _starts_with(whole, prompt) else self.continuation(turn.reply)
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
