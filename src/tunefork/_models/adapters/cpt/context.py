"""Choosing the examples of CPT's context, and finding the type of each of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from os.path import commonprefix
from typing import Any

import numpy as np

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TokenSequence
from tunefork._data import Dataset
from tunefork._data.templates.rendering import ANSWER, QUESTION, Renderer
from tunefork._models.adapters.cpt.policy import INPUT, INPUT_TEMPLATE, LABEL, OUTPUT_TEMPLATE

# Enough to meet every common answer, and to tell the words that all prompts have from those that some have.
_MOST_CANDIDATES = 4096


@dataclass(frozen=True)
class Context:
    # The examples' rows in the data, from 0.
    rows: list[int]
    token_ids: list[int]
    token_types: list[int]


def choose_context(data: Dataset, tokenizer: Any, shots: int, seed: int) -> Context:
    """Each example is a whole record, with any BOS and system prompt, so what follows is one more of the same."""
    random = np.random.RandomState(seed)
    candidates = _candidates(data, random)
    if len(candidates) < shots:
        way_out = "Lower --shots" if candidates else "Use another adapter"
        raise RefusedError(
            f"--adapter cpt needs {shots:,} different, uncut records with a prompt and a reply for its context, and "
            f"the data has {len(candidates):,}. {way_out}, or add some."
        )
    prompts = [each.ids[: each.trained.argmax()].tolist() for each in candidates.values()]
    opening, closing = _shared_start(prompts), _shared_start([prompt[::-1] for prompt in prompts])[::-1]
    # Shuffled again, or the answers' order would give the next one away.
    rows = random.permutation(_balanced(candidates, shots)).tolist()
    ids, types = [], []
    for number, example in enumerate(candidates[row] for row in rows):
        own = _token_types(example, opening, closing) + number * LABEL
        if example.ids[0] == tokenizer.bos_token_id and example.ids[0] not in example.ids[1:]:
            own[0] = 0
        gap = _after_stop(tokenizer, int(example.ids[-1]))
        ids += example.ids.tolist() + gap
        types += own.tolist() + [0] * len(gap)
    return Context(rows, ids, types)


def _candidates(data: Dataset, random: np.random.RandomState) -> dict[int, TokenSequence]:
    """By row, in random order."""
    _, distinct = np.unique(data.column("digest"), return_index=True)
    whole = np.intersect1d(distinct, np.flatnonzero(data.column("is_cut") == 0))
    examples = (data[index] for index in random.permutation(whole).tolist())
    # Of plain text, every token but the first is a target.
    prompted = ((each.row, each.sequences[-1]) for each in examples if not each.sequences[-1].trained[1:].all())
    return dict(islice(prompted, _MOST_CANDIDATES))


def _balanced(candidates: dict[int, TokenSequence], shots: int) -> list[int]:
    """The answers take turns. Where they all differ, that is the first `shots` rows."""
    by_answer: dict[bytes, list[int]] = {}
    for row, example in candidates.items():
        by_answer.setdefault(example.ids[example.trained].tobytes(), []).append(row)
    in_turns = chain.from_iterable(zip_longest(*by_answer.values()))
    return list(islice((row for row in in_turns if row is not None), shots))


def _shared_start(lists: Sequence[list[int]]) -> list[int]:
    return list(commonprefix(lists))  # noqa: RUF071 (these are not paths)


def _token_types(example: TokenSequence, opening: list[int], closing: list[int]) -> np.ndarray:
    """The templates are what every prompt begins and ends with: the chat template's words, and the user's own."""
    types = np.full(len(example), INPUT)
    types[: len(opening)] = INPUT_TEMPLATE
    for reply in np.flatnonzero(example.trained[1:] & ~example.trained[:-1]) + 1:
        length = len(_shared_start([example.ids[:reply][::-1].tolist(), closing[::-1]]))
        types[reply - length : reply] = OUTPUT_TEMPLATE
    types[example.trained] = LABEL
    return types


def _after_stop(tokenizer: Any, stop_id: int) -> list[int]:
    """What a chat template writes after a reply's stop token, such as a line break."""
    if not tokenizer.chat_template:
        return []
    ending = Renderer(tokenizer).attempt([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2]
    ids = tokenizer.encode(ending, add_special_tokens=False)
    return ids[ids.index(stop_id) + 1 :] if stop_id in ids else []
