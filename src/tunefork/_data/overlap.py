"""The held-out records that are near-duplicates of training records."""

import hashlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tunefork._core.phases import phase
from tunefork._data.cache import cached_value
from tunefork._data.dataset import Dataset
from tunefork._data.similarity import joined, similar_pairs
from tunefork._data.splitting import keys_of_records
from tunefork._data.words import Words

_SHOWN = 160


class Overlap(NamedTuple):
    held_out: int
    training: int
    example: list[str]
    """A held-out prompt and a training prompt, or nothing."""


def near_duplicates(data: Dataset, held_out: Dataset) -> Overlap:
    """Equal prompts do not count: they are kept apart already, or else they name a task and no record."""
    identity = [
        (each.fingerprint, hashlib.sha256(each.column("keys").tobytes()).hexdigest()) for each in (data, held_out)
    ]
    return Overlap(*cached_value(["near-duplicates", identity], lambda: _compare(data, held_out)))


@phase("looking for near-duplicates of the held-out records")
def _compare(data: Dataset, held_out: Dataset) -> Overlap:
    trained = keys_of_records(data)["prompt"]
    is_new = ~np.isin(keys_of_records(held_out)["prompt"], trained)

    def prompts() -> Iterator[tuple[str, int]]:
        return chain(_prompts(data), (each for each, counts in zip(_prompts(held_out), is_new, strict=True) if counts))

    texts = Words.of(prompts())
    pairs = np.sort(similar_pairs(texts), axis=0)
    crossing = pairs[:, (pairs[0] < len(trained)) & (pairs[1] >= len(trained))]
    if not crossing.size:
        return Overlap(0, 0, [])
    ours, theirs = np.split(joined(np.arange(len(texts)), pairs), [len(trained)])
    example = [next(islice(prompts(), index, None))[0] for index in crossing[::-1, 0].tolist()]
    return Overlap(int(np.isin(theirs, ours).sum()), int(np.isin(ours, theirs).sum()), list(map(shortened, example)))


def shortened(text: str) -> str:
    """One line. Both ends stay, since a template may fill either."""
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} ... {text[-_SHOWN // 2 :]}"


def _prompts(dataset: Dataset) -> Iterator[tuple[str, int]]:
    for part in dataset.parts:
        yield from part.store.prompts(part.taken[np.unique(part.column("row"), return_index=True)[1]])
