"""Sequences merged into tries, so that a shared prefix is computed once and nothing is padded."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tunefork._core.sequences import TokenSequence

Indices = NDArray[np.int64]
# Of a micro-batch's token budget.
_WORTHWHILE_SHARE = 1 / 32


@dataclass(frozen=True)
class Forest:
    """The tries' tokens in depth-first order. Node `i` sees node `j` when `j <= i < end[j]`.

    The sequences `A B C`, `A B D` and `E F` give six nodes, and each array is (nodes,):

        tokens     A  B  C  D  E  F
        positions  0  1  2  2  0  1      a node's depth, which is its position id
        end        4  4  3  4  6  6      the index past its last descendant
        runs       (0, 3), (3, 4), (4, 6)
        paths      [0, 1, 2], [0, 1, 3], [4, 5]
    """

    tokens: Indices
    positions: Indices
    end: Indices
    # Each sequence adds one unbranched run of nodes, unless it is a prefix of another. These are (start, stop).
    runs: list[tuple[int, int]]
    # For each sequence, in the order given, the node of each of its tokens.
    paths: list[Indices]

    def __len__(self) -> int:
        return len(self.tokens)

    def ancestors(self, node: int) -> Indices:
        return np.flatnonzero(self.end[:node] > node)

    def padded_to(self, size: int) -> "Forest":
        """With one more run, which no path reaches. It repeats the first node, so its values are as tame as those."""
        if not (spare := size - len(self)):
            return self
        tokens, positions, end = (
            np.pad(each, (0, spare), constant_values=value)
            for each, value in ((self.tokens, max(self.tokens[0], 0)), (self.positions, 0), (self.end, size))
        )
        return Forest(tokens, positions, end, [*self.runs, (len(self), size)], self.paths)


def build_forest(sequences: Sequence[TokenSequence]) -> Forest:
    # In sorted order a sequence shares most with the one before it, and new nodes come out depth-first.
    order = sorted(range(len(sequences)), key=lambda index: _sort_key(sequences[index]))
    tokens, positions, end = np.zeros((3, sum(map(len, sequences))), dtype=np.int64)
    paths = [tokens[:0]] * len(sequences)
    runs = []
    size, previous = 0, None
    for index in order:
        ids = sequences[index].ids
        shared = 0 if previous is None else _shared_length(sequences[previous], sequences[index])
        start, size = size, size + len(ids) - shared
        tokens[start:size] = ids[shared:]
        positions[start:size] = np.arange(shared, len(ids))
        paths[index] = np.concatenate([paths[previous or 0][:shared], np.arange(start, size)])
        end[paths[index]] = size
        if size > start:
            runs.append((start, size))
        previous = index
    return Forest(tokens[:size], positions[:size], end[:size], runs, paths)


def cut_micro_batches(
    items: Sequence[Sequence[TokenSequence]],
    budget: int,
    rope_regime: Callable[[int], Hashable],
    size: Callable[[Sequence[TokenSequence]], int] | None = None,
) -> list[list[int]]:
    """Share out the items' indices so that each forest has at most `budget` nodes.

    An item is never split, so one that is over the budget goes alone. Items share a micro-batch only
    where `rope_regime` gives the same value for their lengths. With `size`, that is what an item takes of the budget,
    whatever it shares with others.
    """
    batches = []
    rope_regimes = [rope_regime(max(map(len, item))) for item in items]
    for kind in dict.fromkeys(rope_regimes):
        members = [index for index in in_forest_order(items) if rope_regimes[index] == kind]
        shared = np.array([0, *shared_lengths([items[index][0] for index in members])])
        added = np.array([(size or count_nodes)(items[index]) for index in members]) - (0 if size else shared)
        start = 0
        while start < len(members):
            stop = start + _groups_in_next_micro_batch(shared[start:], added[start:], budget)
            batches.append(members[start:stop])
            start = stop
    return batches


def _groups_in_next_micro_batch(shared: Indices, added: Indices, budget: int) -> int:
    """As many as fit, or fewer where that spares the following one a long prefix, such as GRPO's shared prompt."""
    sizes = shared[0] + np.cumsum(added)
    most = max(1, int(np.searchsorted(sizes, budget, side="right")))
    if most == len(sizes):
        return most
    half_full = [count for count in range(most, 0, -1) if 2 * sizes[count - 1] >= budget]
    cheapest = min(half_full, key=lambda count: shared[count], default=most)
    return cheapest if shared[most] - shared[cheapest] > budget * _WORTHWHILE_SHARE else most


def in_forest_order(items: Sequence[Sequence[TokenSequence]]) -> list[int]:
    """The items' indices, with those that begin alike side by side."""
    return sorted(range(len(items)), key=lambda index: _sort_key(items[index][0]))


def count_nodes(sequences: Sequence[TokenSequence]) -> int:
    """The size of the sequences' forest, without building it."""
    return sum(map(len, sequences)) - sum(shared_lengths(sequences))


def node_positions(sequences: Sequence[TokenSequence]) -> Indices:
    """The forest's `positions`, without building it."""
    ordered = sorted(sequences, key=_sort_key)
    spans = zip([0, *shared_lengths(ordered)], map(len, ordered), strict=True)
    return np.concatenate([np.arange(shared, length) for shared, length in spans])


def shared_lengths(sequences: Sequence[TokenSequence]) -> list[int]:
    """How many tokens each sequence after the first finds already in the forest."""
    return [_shared_length(*pair) for pair in pairwise(sorted(sequences, key=_sort_key))]


def _sort_key(sequence: TokenSequence) -> bytes:
    return sequence.ids.astype(">u8").tobytes()


def _shared_length(one: TokenSequence, other: TokenSequence) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one.ids[:length] != other.ids[:length])
    return int(differences[0]) if len(differences) else length


def side_by_side(sequences: Sequence[TokenSequence]) -> Forest:
    """A forest with no shared nodes, for an encoder, in which a token's states depend on those after it too."""
    lengths = list(map(len, sequences))
    runs = list(pairwise([0, *np.cumsum(lengths).tolist()]))
    tokens, positions = np.concatenate([each.ids for each in sequences]), np.concatenate(list(map(np.arange, lengths)))
    end = np.repeat([stop for _, stop in runs], lengths)
    return Forest(tokens.astype(np.int64), positions, end, runs, [np.arange(*run) for run in runs])
