"""Finding near-duplicates. MinHash proposes pairs of texts, and their true Jaccard similarity decides."""

import numpy as np
from numpy.typing import NDArray

from tunefork._data.words import Indices, Words, distinct, mixed, runs_of, without_templates

# The least share of their words and pairs of words that near-duplicates have in common.
SIMILARITY = 0.6

# A signature keeps one byte of each MinHash value. Texts are candidates if a band of them is equal.
_VALUES, _BAND = 96, 3
# Under this estimate, which is four standard deviations short of the similarity, a pair is not worth checking.
_LEAST_ESTIMATE = 0.4
_PAIRS_AT_ONCE = 1 << 14
# A shingle's number holds its text in the high bits, and its hash in these low ones.
_HASH_BITS = np.uint64(44)


def similar_pairs(texts: Words) -> Indices:
    """Pairs of near-duplicates, as two rows. They are enough to connect each group, and far fewer than all pairs."""
    _, firsts, which = np.unique(texts.digests(), return_index=True, return_inverse=True)
    copies = np.flatnonzero((firsts[which] != np.arange(len(texts))) & (texts.lengths > 0))
    found = [np.stack([firsts[which[copies]], copies])]
    own = without_templates(texts[firsts])
    firsts, own = firsts[own.lengths > 0], own[np.flatnonzero(own.lengths)]

    signatures, groups = _signatures(own), np.arange(len(own))
    for start in range(0, _VALUES, _BAND):
        pairs = _neighbours(signatures, start)
        pairs = pairs[:, groups[pairs[0]] != groups[pairs[1]]]
        pairs = pairs[:, _estimates(signatures, pairs) >= _LEAST_ESTIMATE]
        pairs = pairs[:, _jaccard(own[pairs[0]], own[pairs[1]]) >= SIMILARITY]
        groups = joined(groups, pairs)
        found.append(firsts[pairs])
    return np.concatenate(found, axis=1)


def joined(groups: Indices, pairs: Indices) -> Indices:
    """Merges the groups of each pair. A group is named by its first member, before and after."""
    groups = groups.copy()
    while (pairs := pairs[:, groups[pairs[0]] != groups[pairs[1]]]).size:
        ends = groups[pairs]
        np.minimum.at(groups, ends.max(axis=0), ends.min(axis=0))
        while ((above := groups[groups]) != groups).any():
            groups = above
    return groups


def _shingles(texts: Words) -> NDArray[np.uint64]:
    """Each text's distinct words and pairs of words, in the order of the texts."""
    words, owners, positions = texts.flat()

    def numbered(hashes: NDArray[np.uint64], of: Indices) -> NDArray[np.uint64]:
        return of.astype(np.uint64) << _HASH_BITS | hashes >> (np.uint64(64) - _HASH_BITS)

    singles, later = distinct(numbered(mixed(words, np.zeros_like(words)), owners)), np.flatnonzero(positions)
    parts = [singles, numbered(mixed(words[later - 1], words[later]), owners[later])]
    # Long texts of a few symbols, such as grids of digits, all have the same pairs. Longer runs tell them apart.
    is_repetitive = (4 * _sizes(singles, len(texts)) < texts.lengths)[owners]
    parts.append(numbered(runs_of(words[is_repetitive], owners[is_repetitive])[0], owners[is_repetitive]))
    return distinct(np.concatenate(parts))


def _sizes(shingles: NDArray[np.uint64], count: int) -> Indices:
    return np.bincount((shingles >> _HASH_BITS).astype(np.int64), minlength=count)


def _signatures(texts: Words) -> NDArray[np.uint8]:
    from rensa import RMinHash

    signatures = np.empty((len(texts), _VALUES), np.uint8)
    for part in texts.slices():
        shingles = _shingles(own := texts[part])
        offsets = np.cumsum(np.pad(_sizes(shingles, len(own)), (1, 0))).astype(np.uint64)
        hashes = shingles & ((np.uint64(1) << _HASH_BITS) - np.uint64(1))
        rows = RMinHash.digest_matrix_from_flat_token_hashes(mixed(hashes, hashes), offsets, _VALUES, 0).to_rows()
        signatures[part] = np.array(rows, np.uint32).astype(np.uint8)
    return signatures


def _neighbours(signatures: NDArray[np.uint8], start: int) -> Indices:
    """Each text and the next with the same band, so that a crowded band costs no more than its size.

    The values after the band decide the order, which brings the most similar together.
    """
    columns = np.arange(start, start + 8) % _VALUES
    keys = np.ascontiguousarray(signatures[:, columns]).view(">u8").ravel().astype(np.uint64)
    order = np.argsort(keys, kind="stable")
    bands = keys[order] >> np.uint64(8 * (8 - _BAND))
    at = np.flatnonzero(bands[1:] == bands[:-1])
    return np.stack([order[at], order[at + 1]])


def _estimates(signatures: NDArray[np.uint8], pairs: Indices) -> NDArray[np.float64]:
    estimates = np.empty(pairs.shape[1])
    for start in range(0, len(estimates), _PAIRS_AT_ONCE):
        first, second = signatures[pairs[:, start : start + _PAIRS_AT_ONCE]]
        estimates[start : start + _PAIRS_AT_ONCE] = np.count_nonzero(first == second, axis=1) / _VALUES
    return estimates


def _jaccard(first: Words, second: Words) -> NDArray[np.float64]:
    similarities = np.empty(len(first))
    for part in first.slices():
        count, both = len(first[part]), np.concatenate([_shingles(first[part]), _shingles(second[part])])
        union = _sizes(distinct(both), count)
        similarities[part] = (_sizes(both, count) - union) / union
    return similarities
