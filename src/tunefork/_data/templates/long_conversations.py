"""A long conversation's sequences, in time that grows with its length and not with the square of it.

Rendering each reply under its whole prompt repeats all that came before. So what each reply adds is learned from short
excerpts, and the sum of the additions is used only if it equals the real rendering, token for token.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tunefork._core.sequences import TokenSequence
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.encoding import Encoder, continues
from tunefork._data.templates.rendering import QUESTION
from tunefork._data.templates.turns import TurnWriter, answered

_FEWEST_REPLIES, _REPLIES_IN_EXCERPT = 12, 4


def is_long(record: Document | Conversation) -> bool:
    return isinstance(record, Conversation) and len(record.replies) >= _FEWEST_REPLIES and not record.prefill


def long_sequences(record: Conversation, writer: TurnWriter, encoder: Encoder) -> Iterator[TokenSequence]:
    """After `merge`, they are those of `writer.turns(record)`."""

    def encode(messages: list[Message], replies: list[int]) -> list[TokenSequence]:
        return encoder.sequences(writer.turns(replace(record, messages=messages, replies=replies)))

    if not (replies := answered(record)):
        return
    encode(record.messages, [])  # The template may have to be extended for the whole.
    # Replies that go on from each other, and what each but the first adds.
    chains: list[tuple[list[int], list[TokenSequence]]] = [([replies[0]], [])]
    try:
        for start in range(0, len(replies) - 1, _REPLIES_IN_EXCERPT):
            first, *rest = replies[start : start + _REPLIES_IN_EXCERPT + 1]
            excerpt = [QUESTION, *record.messages[first : rest[-1] + 1]]
            sequences = encode(excerpt, [index - first + 1 for index in (first, *rest)])
            for index, earlier, later in zip(rest, sequences, sequences[1:], strict=False):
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
