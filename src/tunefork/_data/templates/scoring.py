"""A finished conversation as a reward model reads it, in training and in use alike."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, TokenSequence
from tunefork._data.problems import BadRecordError
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.rendering import ChatTemplateError
from tunefork._data.templates.turns import Turn, TurnWriter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ScoringEncoder:
    """Gives the ids of `apply_chat_template`, or without a template those of the prompt, the reply and EOS."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self._writer, self._encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)

    def __call__(self, question: Question, completion: str) -> TokenSequence:
        """`completion` is without its stop token. The one target is the last token, where the score is read."""
        return scored_sequences(self._encoder, [self._finished(question, completion)])[0]

    def check(self, questions: Sequence[Question]) -> None:
        """Refuse a question that could not be read whatever its reply."""
        for question in questions:
            self._finished(question, "Yes.")

    def _finished(self, question: Question, completion: str) -> Turn:
        messages = [*question.messages, {"role": "assistant", "content": question.prefill + completion}]
        try:
            return self._writer.finished(messages, question.tools, question.plain_prompt)
        except BadRecordError as error:
            # The bare flag would give the policy a template, not the reward model.
            option = "`tunefork reward --chat-template FILE`"
            cause = error.explain(option=option) if isinstance(error, ChatTemplateError) else error
            raise RefusedError(f"The reward model cannot read {question.place}: {cause}") from None


def scored_sequences(encoder: Encoder, finished: Sequence[Turn]) -> list[TokenSequence]:
    # A template has written its own ending.
    endings = [[] if turn.is_templated else [turn.stop_id] for turn in finished]
    return [_scored(ids + ending) for ids, ending in zip(encoder.prompts(finished), endings, strict=True)]


def cut_scored(sequence: TokenSequence, max_length: int | None) -> TokenSequence:
    return _scored(sequence.ids[:max_length].tolist()) if max_length and len(sequence) > max_length else sequence


def _scored(ids: list[int]) -> TokenSequence:
    return TokenSequence(np.array(ids, dtype=np.int32), np.arange(len(ids)) == len(ids) - 1)
