"""Choosing records from the sources: the held-out share, then the weights. A text's windows stay together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError
from tunefork._data.dataset import Dataset, Part
from tunefork._data.sources import DataSource
from tunefork._data.tokenising import Tokeniser, short_name

# Each use of the seed has its own stream.
_HOLDING_OUT, _WEIGHTING = 1, 2


def load_sources(sources: Sequence[DataSource], tokeniser: Tokeniser) -> Dataset:
    """Every record of every source, once."""
    parts, first_row = [], 0
    for source in sources:
        store = tokeniser.store(source)
        part = Part(short_name(source), store, np.arange(len(store.examples)), first_row)
        if not len(part.taken):
            raise RefusedError(f"Nothing in {source.name} is left to use. {' '.join(part.warnings()[:4])}")
        parts.append(part)
        first_row += store.account.rows
    return Dataset(parts)


def hold_out(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset]:
    """The rest, and that share of each source. A source of two records or more gives at least one to each."""
    rest, held = [], []
    for part in dataset.parts:
        records = part.counts.kept
        count = min(records - 1, max(1, round(share * records)))
        is_held = _draw(part, count, seed, _HOLDING_OUT)
        rest.append(replace(part, taken=part.taken[~is_held], held_out=count))
        held.append(replace(part, taken=part.taken[is_held], is_split_off=True))
    if not any(part.held_out for part in rest):
        raise RefusedError("--eval-share cannot split a single record. Leave it out, or give --eval-data.")
    return Dataset(rest), Dataset(held)


def weigh(dataset: Dataset, weights: Sequence[float], seed: int) -> Dataset:
    """Each source as many times as its weight says. The same records make up the fraction in every epoch."""
    parts = []
    for part, weight in zip(dataset.parts, weights, strict=True):
        records = part.counts.kept
        passes, extra = divmod(max(1, round(weight * records)), records)
        taken = np.concatenate([np.tile(part.taken, passes), part.taken[_draw(part, extra, seed, _WEIGHTING)]])
        parts.append(replace(part, taken=taken, weight=weight, left_out=0 if passes else records - extra))
    return Dataset(parts)


def _draw(part: Part, count: int, seed: int, purpose: int) -> NDArray[np.bool_]:
    """Marks the examples of `count` records."""
    rows = part.column("row")
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    return np.isin(rows, np.random.RandomState([seed, 0, purpose]).permutation(np.unique(rows))[:count])
