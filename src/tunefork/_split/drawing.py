"""Choosing whole groups of records for the test side, with each label in proportion."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError
from tunefork._data.words import Indices


def draw_test(groups: Indices, labels: Indices, share: float, seed: int) -> NDArray[np.bool_]:
    """Which records are held out. `labels` count from 0, and every label keeps a record to train on."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise RefusedError(
            "Nothing can be held out, since the data is one record or its duplicates and near-duplicates. Add others."
        )
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    order = np.random.RandomState(seed).permutation(len(sizes))
    side = _TestSide(groups, sizes, labels, room=max(1, round(share * len(groups))))
    shares = [share * total for total in side.totals]

    by_label = groups[np.lexsort((np.argsort(order)[groups], labels))]
    with_label = np.split(by_label, np.cumsum(side.totals)[:-1])
    for label in np.argsort(side.totals, kind="stable")[::-1].tolist():
        own = with_label[label]
        # A group that is larger than the label's share is the last resort.
        for group in own[np.argsort(np.maximum(sizes[own], shares[label]), kind="stable")]:
            if side.held[label] or not side.room:
                break
            side.fill([group], side.totals)
    for limits in (list(map(math.floor, shares)), list(map(math.ceil, shares)), side.totals):
        side.fill(order.tolist(), limits)
    if not side.is_taken.any():
        side.is_taken[order[sizes[order].argmin()]] = True
    return side.is_taken[groups]


class _TestSide:
    def __init__(self, groups: Indices, sizes: Indices, labels: Indices, room: int) -> None:
        self.room, self.is_taken = room, np.zeros(len(sizes), bool)
        self.totals: list[int] = np.bincount(labels).tolist()
        self.held = [0] * len(self.totals)
        self._labels = labels[np.argsort(groups, kind="stable")].tolist()
        self._starts = [0, *np.cumsum(sizes).tolist()]

    def fill(self, groups: Iterable[int], limits: Sequence[int]) -> None:
        """Takes each group that fits the room that is left, and the limit of each of its labels."""
        for group in groups:
            if not self.room:
                return
            start, stop = self._starts[group : group + 2]
            if self.is_taken[group] or stop - start > self.room:
                continue
            counts = Counter(self._labels[start:stop]).items()
            if all(self.held[label] + count <= min(limits[label], self.totals[label] - 1) for label, count in counts):
                self.is_taken[group] = True
                self.room -= stop - start
                for label, count in counts:
                    self.held[label] += count
