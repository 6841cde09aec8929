"""Many texts as one array of hashed words, and the removal of the wording that a template gave them."""

import re
import string
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._data.store import short_digest

Indices = NDArray[np.int64]

# Characters that are compared at each end of a long text.
_END = 4000
_TEXTS_AT_ONCE, _WORDS_AT_ONCE = 512, 1 << 17
# It counts as a word, since "a + b" and "a - b" are different questions. Markdown's stars are not spaced like one.
_OPERATOR = re.compile(r"(?<=[\w)])( ?)([-+*/=<>^%]{1,2})\1(?=[\w(])")
# Beside two letters, as in "well-known", it is no minus.
_HYPHEN = re.compile(r"-(?:(?<=[^\W\d]{2}-)|(?=[^\W\d]{2}))")
_WITHOUT_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation, " "))
# Chinese and Japanese put no spaces between words, so each character counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^{_UNSPACED}\\s\u00a1\u00ab\u00bb\u00bf\u2000-\u206f\u3000-\u303f]+")
_ODD = np.uint64(0x9E3779B97F4A7C15)

# A run of this many words belongs to a template if many texts have it. A text's start and end count as words.
_RUN = 4
_MANY = 20
# A template leaves room for more words in a row than this. Texts with only shorter gaps in their shared wording are
# variants of one text, as with other names and numbers, unless over a tenth of all texts have that wording.
_FEW_WORDS = 3
# In a shorter text, as in "Give a synonym of X", even one word is the whole question.
_SHORTEST_VARIANT = 20


def clipped(text: str) -> str:
    """A long text keeps its ends, and one word stands for its middle."""
    if len(text) <= 2 * _END + 20:
        return text
    return f"{text[:_END]} {short_digest(text[_END:-_END].encode(errors='replace')):x} {text[-_END:]}"


@dataclass(frozen=True)
class Words:
    hashes: NDArray[np.uint32]
    starts: Indices
    lengths: Indices

    @classmethod
    def of(cls, texts: Iterable[tuple[str, int]]) -> "Words":
        """Each text comes with the key of its images. Texts with different keys have no word in common."""
        from rensa import RMinHash

        hashes, lengths, remaining = array("I"), array("q"), iter(texts)
        while batch := list(islice(remaining, _TEXTS_AT_ONCE)):
            rows = RMinHash.hash_token_sets([_words_in(text) for text, _ in batch])
            lengths.extend(sizes := list(map(len, rows)))
            keys = np.repeat(np.array([key for _, key in batch], np.uint64), sizes)
            own = mixed(np.fromiter(chain.from_iterable(rows), np.uint64), keys)
            hashes.frombytes((own >> np.uint64(32)).astype(np.uint32).tobytes())
        counts = np.array(lengths, np.int64)
        return cls(np.frombuffer(hashes, np.uint32), np.cumsum(counts) - counts, counts)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: Indices | slice) -> "Words":
        return Words(self.hashes, self.starts[which], self.lengths[which])

    def flat(self) -> tuple[NDArray[np.uint64], Indices, Indices]:
        """Every word, the number of its text, and its position in that."""
        owners = np.repeat(np.arange(len(self)), self.lengths)
        positions = np.arange(len(owners)) - (np.cumsum(self.lengths) - self.lengths)[owners]
        return self.hashes[self.starts[owners] + positions].astype(np.uint64), owners, positions

    def slices(self) -> Iterator[slice]:
        """Of few enough words that the work on each stays in the processor's cache."""
        ends, start = np.cumsum(self.lengths + 16), 0
        while start < len(self):
            stop = int(np.searchsorted(ends, ends[start] + _WORDS_AT_ONCE))
            yield slice(start, stop)
            start = stop

    def digests(self) -> NDArray[np.uint64]:
        """Equal for texts with the same words in the same order."""
        digests = np.zeros(len(self), np.uint64)
        for part in self.slices():
            words, owners, positions = self[part].flat()
            np.add.at(digests[part], owners, mixed(words, positions.astype(np.uint64)))
        return digests


def mixed(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A hash of both, in their order."""
    value = first * _ODD + second
    value = (value ^ (value >> np.uint64(32))) * _ODD
    return value ^ (value >> np.uint64(29))


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Sorted. For integers, `np.unique` takes several times as long in some releases."""
    values = np.sort(values)
    return values[np.concatenate([[True], values[1:] != values[:-1]])[: len(values)]]


def runs_of(words: NDArray[np.uint64], owners: Indices) -> tuple[NDArray[np.uint64], Indices]:
    """A hash of the run that begins one word before each word, and how many of the text's words it has from there."""
    runs, reach = np.zeros(len(words), np.uint64), np.zeros(len(words), np.int64)
    padded_words, padded_owners = np.pad(words, _RUN), np.pad(owners, _RUN, constant_values=-1)
    for shift in range(-1, _RUN - 1):
        window = slice(_RUN + shift, _RUN + shift + len(words))
        is_inside = padded_owners[window] == owners
        runs = runs * _ODD + padded_words[window] * is_inside
        reach += is_inside & (shift >= 0)
    return mixed(runs, runs), reach


def without_templates(texts: Words) -> Words:
    """Each text's own words. The texts must differ from each other, so that copies do not pass for a template."""
    many = _most_by_chance(len(texts))
    # Runs are counted by their hash, in a table with enough room that chance adds little to a count.
    bits = max(20, int(16 * texts.lengths.sum() / many).bit_length())
    counts, shift = np.zeros(1 << bits, np.uint32), np.uint64(64 - bits)
    for part in texts.slices():
        words, owners, _ = texts[part].flat()
        slots = (runs_of(words, owners)[0] >> shift).astype(np.int64)
        np.add.at(counts, distinct(owners << bits | slots) & ((1 << bits) - 1), np.uint32(1))

    hashes, lengths = array("I"), np.zeros(len(texts), np.int64)
    for part in texts.slices():
        words, owners, positions = (own := texts[part]).flat()
        runs, reach = runs_of(words, owners)
        # Only one of a run's places may lie past the text's end.
        seen = counts[(runs >> shift).astype(np.int64)] * (reach >= _RUN - 2)
        is_own = ~_covered(seen > many, positions, reach)
        is_variant = _longest_stretch(is_own, owners, positions, len(own)) <= _FEW_WORDS
        is_variant &= own.lengths >= _SHORTEST_VARIANT
        is_own |= is_variant[owners] & ~_covered(seen > max(many, len(texts) / 10), positions, reach)
        lengths[part] = np.bincount(owners[is_own], minlength=len(own))
        hashes.frombytes(words[is_own].astype(np.uint32).tobytes())
    return Words(np.frombuffer(hashes, np.uint32), np.cumsum(lengths) - lengths, lengths)


def _most_by_chance(count: int) -> float:
    """How many of `count` texts may share a run that is no template. Among more texts, more share a usual phrase."""
    in_small_data = max(2, count / 10, min(8, count / 2))
    return min(in_small_data, max(_MANY, count**0.5 / 5))


def _longest_stretch(is_own: NDArray[np.bool_], owners: Indices, positions: Indices, count: int) -> Indices:
    stretches, longest = np.cumsum(~is_own | (positions == 0))[is_own], np.zeros(count, np.int64)
    np.maximum.at(longest, owners[is_own], np.bincount(stretches)[stretches])
    return longest


def _covered(is_common: NDArray[np.bool_], positions: Indices, reach: Indices) -> NDArray[np.bool_]:
    covered, common = np.zeros(len(is_common), bool), np.flatnonzero(is_common)
    covered[common[positions[common] > 0] - 1] = True
    for shift in range(_RUN - 1):
        covered[common[reach[common] > shift] + shift] = True
    return covered


def _words_in(text: str) -> list[str]:
    is_ascii = text.isascii()
    folded = text.lower() if is_ascii else unicodedata.normalize("NFKC", text).casefold()
    # In hexadecimal, an operator outlasts the removal of punctuation.
    named = _OPERATOR.sub(lambda found: f" operator{found[2].encode().hex()} ", _HYPHEN.sub(" ", folded))
    spaced = named.translate(_WITHOUT_PUNCTUATION)
    words = spaced.split() if is_ascii else _WORD.findall(spaced)
    return words or text.split()  # It may consist of symbols.
