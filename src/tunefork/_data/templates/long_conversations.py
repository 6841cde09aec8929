"""A long conversation's sequences, in time that grows with its length and not with the square of it.

Rendering each reply under its whole prompt repeats all that came before. So what each reply adds is learned from short
excerpts, and the sum of the additions is used only if it equals the real rendering, token for token.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np

from tunefork._core.sequences import TokenSequence
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.images import sources_of
from tunefork._data.schema.messages import Message
from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.encoding import Encoder, continues
from tunefork._data.templates.rendering import QUESTION
from tunefork._data.templates.turns import TurnWriter, answered

_FEWEST_REPLIES, _REPLIES_IN_EXCERPT, _EXCERPTS_AT_ONCE = 12, 3, 128


def is_long(record: Document | Conversation) -> bool:
    if isinstance(record, Document) or len(record.replies) < _FEWEST_REPLIES:
        return False
    return not record.prefill and not sources_of(record.messages)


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
