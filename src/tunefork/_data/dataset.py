"""The examples that a run trains on or evaluates: loaded from their sources, and weighted."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TEXT_TAKES, Example
from tunefork._data.account import counted
from tunefork._data.sources import DataSource
from tunefork._data.store import Store
from tunefork._data.tokenising import Tokeniser, short_name

_SKIPPED_SHOWN = 20


@dataclass(frozen=True)
class Counts:
    """`rows` is the sum of `kept`, `dropped`, `skipped`, `held_out` and `left_out`.

    Records that were `cut` are among the kept. The counts from `examples` on are those of one epoch, with each
    window of a long text and each repeat by a weight.
    """

    rows: int
    kept: int
    cut: int
    dropped: int
    skipped: int
    held_out: int
    left_out: int
    examples: int
    sequences: int
    tokens: int
    trained_tokens: int


@dataclass(frozen=True, eq=False)
class Part:
    """What a data set takes of one source."""

    name: str
    store: Store
    taken: NDArray[np.int64]
    """Indices of the store's examples. A weight repeats them."""
    first_row: int = 0
    """Rows are numbered on through the sources."""
    weight: float = 1
    held_out: int = 0
    left_out: int = 0
    is_split_off: bool = False
    """The source's losses are then told by the part that it was split from."""

    def column(self, name: str) -> NDArray[Any]:
        return self.store.examples[name][self.taken]

    def example(self, index: int) -> Example:
        return self.store.example(self.taken[index], self.first_row, self.name)

    @cached_property
    def counts(self) -> Counts:
        account, rows = self.store.account, self.column("row")
        kept = int(np.count_nonzero(np.bincount(rows)))
        dropped, skipped = (0, 0) if self.is_split_off else (account.dropped, account.skipped)
        return Counts(
            rows=kept + dropped + skipped + self.held_out + self.left_out,
            kept=kept,
            cut=len(np.unique(rows[self.column("is_cut") > 0])),
            dropped=dropped,
            skipped=skipped,
            held_out=self.held_out,
            left_out=self.left_out,
            examples=len(self.taken),
            **{name: int(self.column(name).sum(dtype=np.int64)) for name in ("sequences", "tokens", "trained_tokens")},
        )

    def warnings(self) -> list[str]:
        if self.is_split_off:
            return []
        sentences = self.store.account.sentences()
        if skipped := self.store.account.skipped:
            sentences.append(f"{counted(skipped, 'bad row')} skipped (--skip-bad-rows).")
            sentences += [f"skipped {line}" for line in self.store.first_skipped(_SKIPPED_SHOWN)]
        if skipped > _SKIPPED_SHOWN:
            sentences.append(f"the other {skipped - _SKIPPED_SHOWN:,} are listed in {self.store.skipped_list}.")
        return [f"{self.name}: {sentence}" for sentence in sentences]


class Dataset:
    """The examples that have something to train, in the order of the sources."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(len(part.taken) for part in parts)]
        accounts = [part.store.account for part in parts]
        self.stop_ids = sorted({token for account in accounts for token in account.stop_ids})
        """The tokens that replies are trained to end with, or should end with after these prompts."""
        self.added_ids = {token for account in accounts for token in account.added_ids}
        """The tokenizer's special and added tokens that the sources use."""
        self.written_ids = {token for account in accounts for token in account.written_ids}
        """Those of them that the model is trained to write."""
        self.unused_columns = list(dict.fromkeys(name for account in accounts for name in account.unused_columns))
        self.highest_id = max(account.highest_id for account in accounts)
        self.longest = int(self.column("longest").max(initial=0))
        self.counts = Counts(*map(sum, zip(*(vars(part.counts).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.parts[number].example(index - self._starts[number])

    def __iter__(self) -> Iterator[Example]:
        return (part.example(index) for part in self.parts for index in range(len(part.taken)))

    def column(self, name: str) -> NDArray[Any]:
        """One of the store's figures, for each example."""
        return np.concatenate([part.column(name) for part in self.parts])

    def shared(self, name: str) -> Any:
        """The `system` message, `tools`, `template_args` or `plain_ending`, if every conversation has the same."""
        values = [value for part in self.parts for value in part.store.account.contexts.get(name, ())]
        return values[0] if values and values.count(values[0]) == len(values) else None

    @cached_property
    def images(self) -> NDArray[Any]:
        """A row of figures for each distinct image of the sources."""
        rows = np.concatenate([part.store.images.rows for part in self.parts])
        return rows[np.unique(rows["id"], return_index=True)[1]]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with what is trained, and not with how the files are spelled."""
        return hashlib.sha256(self.column("digest").astype("<u8").tobytes()).hexdigest()

    def summary(self) -> str:
        counts = self.counts
        name = self.parts[0].name if len(self.parts) == 1 else f"{len(self.parts)} sources"
        rare = {"skipped": counts.skipped, "held out": counts.held_out, "left out by a weight": counts.left_out}
        others = "".join(f", {count:,} {fate}" for fate, count in rare.items() if count)
        examples = f"{counted(counts.examples, 'example')} an epoch; " if counts.examples != counts.kept else ""
        return (
            f"{name}: {counts.kept:,} of {counted(counts.rows)} kept ({counts.cut:,} cut, {counts.dropped:,} dropped"
            f"{others}); {examples}{counts.tokens:,} tokens{self._use_of_tokens()}; longest {self.longest:,}."
        )

    @property
    def form(self) -> str:
        return self.parts[0].store.account.form

    def _use_of_tokens(self) -> str:
        trained = f", {self.counts.trained_tokens:,} of them trained"
        if self.form in TEXT_TAKES:
            return ""
        return {"prompts": " in prompts", "whole_pairs": " in conversations to score"}.get(self.form, trained)

    def warnings(self) -> list[str]:
        return [warning for part in self.parts for warning in part.warnings()]


# Each use of the seed has its own stream.
HOLDING_OUT, _WEIGHTING = 1, 2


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


def weigh(dataset: Dataset, weights: Sequence[float], seed: int) -> Dataset:
    """Each source as many times as its weight says. The same records make up the fraction in every epoch."""
    parts = []
    for part, weight in zip(dataset.parts, weights, strict=True):
        records = part.counts.kept
        passes, extra = divmod(max(1, round(weight * records)), records) if records else (1, 0)
        is_extra = np.isin(part.column("row"), shuffled_rows(part, seed, _WEIGHTING)[:extra])
        taken = np.concatenate([np.tile(part.taken, passes), part.taken[is_extra]])
        parts.append(replace(part, taken=taken, weight=weight, left_out=0 if passes else records - extra))
    return Dataset(parts)


def shuffled_rows(part: Part, seed: int, purpose: int) -> NDArray[np.int64]:
    # Unlike numpy's newer generators, RandomState promises the same stream in every release.
    return np.random.RandomState([seed, 0, purpose]).permutation(np.unique(part.column("row")))
