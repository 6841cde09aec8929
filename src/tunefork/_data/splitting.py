"""Keeping held-out records apart from those that train. Records with the same prompt stay on one side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError
from tunefork._data.dataset import HOLDING_OUT, Dataset, Part, shuffled_rows
from tunefork._data.store import KEYS

Keys = NDArray[np.void]
"""One row of `KEYS` for each record or example."""
_NO_KEYS = np.empty(0, KEYS)

# A prompt that more than this share of the records have, such as "Write a poem", does not tell records apart.
_NEARLY_ALL = 0.8
# Nor does one that names a whole task among a few: the least share and the least count of its records.
_TASK_SHARE, _TASK_RECORDS = 0.25, 50


class TooFewRecordsError(RefusedError):
    """No record can be held out."""


def hold_out(dataset: Dataset, share: float, seed: int, trained: Keys = _NO_KEYS) -> tuple[Dataset, Dataset]:
    """The rest, and about that share of each source. Conversations that open alike stay together too.

    What an earlier stage has `trained` is held out only if there is nothing else.
    """
    groups = np.split(group_keys(dataset.column("keys"), KEYS.names), np.cumsum([len(p.taken) for p in dataset.parts]))
    seen = np.concatenate([own[mask] for own, mask in zip(groups, are_among(dataset, trained), strict=False)])
    for excluded in (seen, seen[:0]):
        parts = zip(dataset.parts, groups, strict=False)
        if any(map(len, held := [_draw_groups(part, own, share, seed, excluded) for part, own in parts])):
            break
    # Another source may have the same prompts.
    masks = [np.isin(own, np.concatenate(held)) for own in groups[:-1]]
    if not any(mask.any() for mask in masks) or all(mask.all() for mask in masks):
        raise TooFewRecordsError(
            "--eval-share cannot divide a single record or its copies. Leave it out, or give --eval-data."
        )
    return _split(dataset, masks)


def hold_out_ranks(dataset: Dataset, ranks: Sequence[Sequence[int]]) -> tuple[Dataset, Dataset]:
    """A stored split: for each source, the places of the held-out records among its usable ones."""
    rows = (part.column("row") for part in dataset.parts)
    places = (np.unique(each, return_inverse=True)[1] for each in rows)
    return _split(dataset, [np.isin(each, own) for each, own in zip(places, ranks, strict=True)])


def without_held_out(dataset: Dataset, held_out: Dataset) -> Dataset | None:
    """The training records that match no held-out one. None if there are none."""
    masks = are_among(dataset, keys_of_records(held_out))
    return None if all(mask.all() for mask in masks) else _split(dataset, masks)[0]


def split_by_trained(dataset: Dataset, trained: Keys) -> tuple[Dataset, Dataset | None]:
    """The records that a run has not trained on, and those that it has. If all are of one kind, they come first."""
    masks = are_among(dataset, trained)
    if len(np.unique(np.concatenate(masks))) == 1:
        return dataset, None
    return _split(dataset, masks)


def are_among(dataset: Dataset, others: Keys) -> list[NDArray[np.bool_]]:
    """For each part, which of its examples have the prompt of one of the `others`, as their first or their last."""
    own = dataset.column("keys")
    groups = group_keys(np.concatenate([own, others]), ("prompt", "whole"))
    ours, theirs = groups[: len(own)], groups[len(own) :]
    found = np.isin(ours, theirs) | np.isin(ours, others["opening"]) | np.isin(own["opening"], theirs)
    return np.split(found, np.cumsum([len(part.taken) for part in dataset.parts]))[:-1]


def keys_of_records(dataset: Dataset) -> Keys:
    firsts = (np.unique(part.column("row"), return_index=True)[1] for part in dataset.parts)
    return np.concatenate([part.column("keys")[own] for part, own in zip(dataset.parts, firsts, strict=True)])


def group_keys(keys: Keys, names: Sequence[str] | None) -> NDArray[np.uint64]:
    """Each record's first key among `names` that tells it apart, or else its last."""
    assert names
    groups = keys[names[0]].copy()
    for name in names[1:]:
        values, counts = np.unique(groups, return_counts=True)
        most = min(_NEARLY_ALL * len(groups), max(_TASK_SHARE * len(groups), _TASK_RECORDS))
        is_common = np.isin(groups, values[counts > most])
        groups[is_common] = keys[name][is_common]
    return groups


def _draw_groups(
    part: Part, groups: NDArray[np.uint64], share: float, seed: int, excluded: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """Whole groups, in a seeded order, that come as near to the share as they can. At least one is left to train."""
    rows, firsts = np.unique(part.column("row"), return_index=True)
    shuffled = groups[firsts][np.searchsorted(rows, shuffled_rows(part, seed, HOLDING_OUT))]
    values, starts, sizes = np.unique(shuffled, return_index=True, return_counts=True)
    order = np.argsort(starts)
    order = order[~np.isin(values[order], excluded)]
    if len(values) < 2 or not len(order):
        return values[:0]
    wanted, taken = min(len(rows) - 1, max(1, round(share * len(rows)))), []
    for index in order:
        if sizes[index] <= wanted:
            taken.append(index)
            wanted -= sizes[index]
        if not wanted:
            break
    return values[taken or [order[sizes[order].argmin()]]]


def _split(dataset: Dataset, masks: Sequence[NDArray[np.bool_]]) -> tuple[Dataset, Dataset]:
    rest, held = [], []
    for part, is_held in zip(dataset.parts, masks, strict=True):
        held.append(replace(part, taken=part.taken[is_held], is_split_off=True))
        rest.append(replace(part, taken=part.taken[~is_held], held_out=held[-1].counts.kept))
    return Dataset(rest), Dataset(held)
