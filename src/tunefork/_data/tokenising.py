"""One pass over a source: render, tokenise, cut or split, and store, with an account of each loss."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from tunefork._data.account import Account, Event, counted
from tunefork._data.encoding import Encoder, cut, merge
from tunefork._data.problems import BadRecordError, BadRow, Place
from tunefork._data.records import Conversation, Document, Pair, Record
from tunefork._data.sources import Source
from tunefork._data.store import Store, StoreWriter
from tunefork._data.token_cache import cached_store, tokenizer_digest
from tunefork._data.turns import Turn, TurnWriter
from tunefork._errors import RefusedError
from tunefork._sequences import Example, TokenSequence
from tunefork._terminal import say

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_RECORDS_PER_BATCH = 256
# Ends a batch of long records early: the tokenizer holds over 100 bytes for each token.
_CHARACTERS_PER_BATCH = 1 << 20
_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 2, 10


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] | None = None
    max_length: int | None = None
    window: int | None = None
    """The length of the pieces that long plain text is split into."""
    skip_bad_rows: bool = False


class Tokeniser:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int], options: Options) -> None:
        self._arguments = tokenizer, stop_ids, options
        # Taken once and first, since a call can change a tokenizer's padding and truncation.
        self._identity = [tokenizer_digest(tokenizer), sorted(stop_ids), asdict(options)]

    def store(self, source: Source) -> Store:
        """The source's examples, from the cache if they are there."""
        return cached_store([source.fingerprint(), *self._identity], partial(self._fill, source))

    def _fill(self, source: Source, folder: Path) -> None:
        _Pass(source, StoreWriter(folder), *self._arguments).run()


def refusal_of(bad: BadRow) -> RefusedError:
    return RefusedError(f"{bad} To go on without such rows, add --skip-bad-rows.")


def objection_to_sft(record: Record) -> str | None:
    if isinstance(record, Pair):
        hint = f" To train on the chosen ones, add {record.sft_hint}" if record.sft_hint else ""
        return f"it has a chosen and a rejected reply, and sft takes one reply.{hint}"
    if isinstance(record, Conversation) and record.label is not None:
        hint = f" To train on every reply, the bad ones too, add {record.sft_hint}" if record.sft_hint else ""
        return f"its reply is labelled good or bad, and sft takes no labels.{hint}"
    return None


def short_name(source: Source) -> str:
    return Path(source.name).name if Path(source.name).is_absolute() else source.name


class _Rendered(NamedTuple):
    row: int
    record: Record
    # For each of the record's sides, one turn for each reply.
    turns: list[list[Turn]]


class _Pass:
    def __init__(
        self,
        source: Source,
        store: StoreWriter,
        tokenizer: "PreTrainedTokenizerBase",
        stop_ids: Collection[int],
        options: Options,
    ) -> None:
        self._source, self._store, self._options = source, store, options
        self._writer, self._encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
        self._name = short_name(source)
        self._account = Account(max_length=options.max_length, window=options.window)

    def run(self) -> None:
        account, started = self._account, monotonic()
        already_said = set(self._source.warnings)
        next_line_at = started + _SECONDS_TO_FIRST_LINE
        for batch in _batches(self._rendered()):
            encoded = iter(self._encoder.sequences([turn for each in batch for side in each.turns for turn in side]))
            examples = []
            for row, record, turns in batch:
                examples += self._examples(row, record, [list(islice(encoded, len(side))) for side in turns])
            self._store.add(examples)
            if (now := monotonic()) >= next_line_at:
                say(f"tokenising {self._name}: {counted(account.rows)}, {account.rows / (now - started):,.0f} a second")
                next_line_at = now + _SECONDS_BETWEEN_LINES
        account.highest_id = self._store.highest_id
        account.chat_template = self._writer.chat_template
        account.notes = [*self._writer.notes(), *(each for each in self._source.warnings if each not in already_said)]
        self._store.finish(account)

    def _rendered(self) -> Iterator[_Rendered]:
        for row, record in enumerate(self._source.records(self._options.columns)):
            self._account.rows += 1
            if isinstance(record, BadRow):
                self._reject(record)
                continue
            sides = _sides(record)
            try:
                turns = [self._writer.turns(side) for side, _ in sides]
            except BadRecordError as error:
                self._reject(BadRow(record.place, str(error)))
                continue
            if any(self._writer.spells_marker(side) for side, _ in sides):
                self._note("spells_marker", record)
            if any(_has_empty_question(side) for side, _ in sides):
                self._note("empty_prompt", record)
            if self._account.objection_to_sft is None and (objection := objection_to_sft(record)):
                self._account.objection_to_sft = f"{self._where(record.place)}: {objection}"
            yield _Rendered(row, record, turns)

    def _reject(self, bad: BadRow) -> None:
        if not self._options.skip_bad_rows:
            raise refusal_of(bad)
        self._account.skipped += 1
        self._store.skip(f"{self._where(bad.place)}: {bad.cause}")

    def _examples(self, row: int, record: Record, replies: list[list[TokenSequence]]) -> list[tuple[Example, bool]]:
        """What is trained of a record, each with whether it was cut. `replies` has a list for each side."""
        if not all(replies):
            self._note("empty", record)
            return []
        if isinstance(record, Document) and (window := self._options.window) and len(replies[0][0]) > window:
            self._note("windowed", record)
            self._account.stop_ids.add(int(replies[0][0].ids[-1]))
            return [(Example(row, (piece,)), False) for piece in _windows(replies[0][0], window)]

        wholes = [merge(side) for side in replies]
        kept = [[short for each in side if (short := cut(each, self._options.max_length))] for side in wholes]
        if not all(kept):
            self._note("out_of_reach", record)
            return []
        sequences = tuple(sequence for side in kept for sequence in side)
        is_cut = sum(map(len, sequences)) < sum(len(sequence) for side in wholes for sequence in side)
        if is_cut:
            self._note("cut", record)
        labels: list[bool] = []
        is_partly_empty = False
        for (side, label), written, trained in zip(_sides(record), replies, kept, strict=True):
            labels += [] if label is None else [label] * len(trained)
            is_partly_empty |= isinstance(side, Conversation) and len(written) < len(side.replies)
            self._account.stop_ids.update(int(reply.ids[-1]) for reply in written)
        if is_partly_empty:
            self._note("partly_empty", record)
        return [(Example(row, sequences, tuple(labels)), is_cut)]

    def _note(self, event: Event, record: Record) -> None:
        self._account.note(event, self._where(record.place))

    def _where(self, place: Place) -> str:
        """Names the file only in a source of several, so that the account still holds for a renamed one."""
        file = Path(place.path).name
        return str(place) if file == Path(self._name).name else f"{file}, {place}"


def _sides(record: Record) -> list[tuple[Document | Conversation, bool | None]]:
    """The record's texts or conversations, each with its label."""
    if isinstance(record, Pair):
        return [(record.chosen, True), (record.rejected, False)]
    return [(record, record.label if isinstance(record, Conversation) else None)]


def _has_empty_question(side: Document | Conversation) -> bool:
    """As where a spreadsheet's merged cells were exported."""
    messages = side.messages if isinstance(side, Conversation) else []
    return any(message["role"] == "user" and not message["content"].strip() for message in messages)


def _batches(records: Iterable[_Rendered]) -> Iterator[list[_Rendered]]:
    batch, characters = [], 0
    for record in records:
        batch.append(record)
        characters += sum(len(turn.prompt) + len(turn.reply) for side in record.turns for turn in side)
        if len(batch) == _RECORDS_PER_BATCH or characters >= _CHARACTERS_PER_BATCH:
            yield batch
            batch, characters = [], 0
    yield batch


def _windows(sequence: TokenSequence, length: int) -> Iterator[TokenSequence]:
    """A window's first token cannot be a target, so it is the last token of the window before."""
    for start in range(0, len(sequence) - 1, length - 1):
        trained = sequence.trained[start : start + length].copy()
        trained[0] = False
        if trained.any():
            yield TokenSequence(sequence.ids[start : start + length], trained)
