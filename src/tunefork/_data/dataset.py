"""The tokenised records of one file, with an account of all that was cut or left out."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from tunefork._data.encoding import Encoder, cut, merge
from tunefork._data.problems import Place, refusing_at
from tunefork._data.records import Conversation, Record, Records
from tunefork._data.turns import TurnWriter
from tunefork._errors import RefusedError
from tunefork._sequences import Example, TokenSequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_RECORDS_PER_BATCH = 256
_PLACES_SHOWN = 5


@dataclass(frozen=True)
class Counts:
    """`rows` is `kept` plus `dropped`. Records that were `cut` are among the kept."""

    rows: int
    kept: int
    cut: int
    dropped: int
    sequences: int
    tokens: int
    trained_tokens: int


@dataclass
class _Losses:
    """The records that are not trained in full, by cause."""

    max_length: int | None
    empty: list[Place] = field(default_factory=list)
    out_of_reach: list[Place] = field(default_factory=list)
    cut: list[Place] = field(default_factory=list)
    partly_empty: list[Place] = field(default_factory=list)

    def sentences(self) -> list[str]:
        limit = f"{self.max_length} tokens (--max-length)"
        causes = (
            (self.empty, "dropped, with no reply or text to train"),
            (self.out_of_reach, f"dropped, with no trained token in the first {limit}"),
            (self.cut, f"cut on the right at {limit}"),
            (self.partly_empty, "kept with a reply untrained, since it is empty or nothing comes before it"),
        )
        return [f"{_records(len(places))} {cause}: {_first_few(places)}." for places, cause in causes if places]


class Dataset:
    """The records that have something to train, in the file's order."""

    def __init__(self, path: Path, examples: list[Example], stop_ids: Collection[int], losses: _Losses) -> None:
        self.path = path
        self.stop_ids = sorted(stop_ids)
        """The tokens that replies are trained to end with. Generation must stop at each."""
        self._examples = examples
        self._losses = losses
        self.longest = max(map(len, self._sequences()))
        dropped = len(losses.empty) + len(losses.out_of_reach)
        self.counts = Counts(
            rows=len(examples) + dropped,
            kept=len(examples),
            cut=len(losses.cut),
            dropped=dropped,
            sequences=sum(len(example.sequences) for example in examples),
            tokens=sum(map(len, self._sequences())),
            trained_tokens=sum(sequence.target_count for sequence in self._sequences()),
        )

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def __iter__(self) -> Iterator[Example]:
        return iter(self._examples)

    @cached_property
    def fingerprint(self) -> str:
        """Changes with what is trained, and not with how the file is spelled."""
        digest = hashlib.sha256()
        for example in self:
            digest.update(repr([len(sequence) for sequence in example.sequences]).encode())
            for sequence in example.sequences:
                digest.update(sequence.ids.astype("<i4").tobytes() + sequence.trained.tobytes())
        return digest.hexdigest()

    def summary(self) -> str:
        counts = self.counts
        return (
            f"{self.path.name}: {counts.kept:,} of {_records(counts.rows)} kept ({counts.cut:,} cut, "
            f"{counts.dropped:,} dropped); {counts.tokens:,} tokens, {counts.trained_tokens:,} of them trained; "
            f"longest {self.longest:,}."
        )

    def warnings(self) -> list[str]:
        return [f"{self.path.name}: {sentence}" for sentence in self._losses.sentences()]

    def _sequences(self) -> Iterator[TokenSequence]:
        return (sequence for example in self for sequence in example.sequences)


def load_dataset(
    records: Records, tokenizer: "PreTrainedTokenizerBase", max_length: int | None, stop_ids: Collection[int]
) -> Dataset:
    """Tokenise under the tokenizer's chat template, if any. `stop_ids` are those that the model declares."""
    examples = []
    losses = _Losses(max_length)
    trained_stop_ids: set[int] = set()
    for record, replies in _encoded(records, tokenizer, stop_ids):
        whole = merge(replies)
        kept = tuple(short for sequence in whole if (short := cut(sequence, max_length)) is not None)
        if not kept:
            (losses.out_of_reach if whole else losses.empty).append(record.place)
            continue
        if sum(map(len, kept)) < sum(map(len, whole)):
            losses.cut.append(record.place)
        if isinstance(record, Conversation) and len(replies) < len(record.replies):
            losses.partly_empty.append(record.place)
        trained_stop_ids.update(int(reply.ids[-1]) for reply in replies)
        examples.append(Example(record.place.row, kept))
    if not examples:
        raise RefusedError(f"Nothing in {records.path} is left to train. {' '.join(losses.sentences())}")
    return Dataset(records.path, examples, trained_stop_ids, losses)


def _encoded(
    records: Records, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]
) -> Iterator[tuple[Record, list[TokenSequence]]]:
    """Each record with one sequence for each of its replies."""
    writer, encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
    for start in range(0, len(records), _RECORDS_PER_BATCH):
        batch = []
        for record in records.items[start : start + _RECORDS_PER_BATCH]:
            with refusing_at(record.place):
                batch.append((record, writer.turns(record)))
        sequences = iter(encoder.sequences([turn for _, turns in batch for turn in turns]))
        for record, turns in batch:
            yield record, list(islice(sequences, len(turns)))


def _records(count: int) -> str:
    return f"{count:,} record{'' if count == 1 else 's'}"


def _first_few(places: Sequence[Place]) -> str:
    more = len(places) - _PLACES_SHOWN
    return ", ".join(map(str, places[:_PLACES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")
