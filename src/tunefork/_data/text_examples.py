"""Tokenising the records of `classify`, `embed` and `rerank`, as their peers would."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._core.sequences import Example, Question, TokenSequence
from tunefork._data.account import MOST_LABELS, Account
from tunefork._data.forms import Options
from tunefork._data.keys import Wording
from tunefork._data.schema.texts import Texts, number_in
from tunefork._data.source_pass import SourcePass
from tunefork._data.sources import DataSource
from tunefork._data.store import Entry, StoreWriter
from tunefork._data.words import clipped

_RECORDS_PER_BATCH = 256
# Of the other records that are tried as a negative, so many for each that is wanted.
_DRAWS = 20
_ODD = np.uint64(0x9E3779B97F4A7C15)
_key = Wording([], [], [], [], []).key


def text_key(text: str) -> int:
    """The same for texts that differ only in case and white space."""
    return _key([text])


def pair_keys(queries: Any, documents: Any) -> NDArray[np.uint64]:
    """From arrays of `text_key`. A record's is its key `whole`, so a step's pairs can be looked up all at once."""
    return np.array(queries, np.uint64, ndmin=1) * _ODD + np.array(documents, np.uint64, ndmin=1)


def encode_texts(
    tokenizer: Any, inputs: Sequence[tuple[str, ...]], max_length: int | None
) -> list[tuple[TokenSequence, bool]]:
    """Each text or pair, and whether it was cut. A pair loses the end of its longer text."""
    options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
    encoded = (
        tokenizer([each if len(each) > 1 else each[0] for each in inputs], **options)["input_ids"] if inputs else []
    )
    found = []
    for texts, whole in zip(inputs, encoded, strict=True):
        is_cut = bool(max_length and len(whole) > max_length)
        ids = tokenizer(*texts, truncation=True, max_length=max_length, **options)["input_ids"] if is_cut else whole
        found.append((TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) == len(ids) - 1), is_cut))
    return found


def entries_of(records: Sequence[Texts], places: Sequence[str], tokenizer: Any, options: Options) -> list[Entry]:
    """An embedding's sequences are the query, the positive and the negatives, and a reranker's the query with each."""
    inputs = [_inputs(record, options) for record in records]
    encoded = iter(encode_texts(tokenizer, [each for own in inputs for each in own], options.max_length))
    entries = []
    for record, place, own in zip(records, places, inputs, strict=True):
        sequences, cuts = zip(*islice(encoded, len(own)), strict=True)
        columns: dict[str, Any] = {"label": record.label}
        if options.form == "classes":
            texts, answer = list(own[0]), ", ".join(record.label) if isinstance(record.label, list) else record.label
            key, whole = _key(texts), _key([*texts, answer or ""])
        else:
            texts, answer = [record.text], record.pair
            columns["keys"] = keys = [text_key(each) for each in (record.text, record.pair, *record.negatives) if each]
            key, whole = keys[0], int(pair_keys(keys[0], keys[min(1, len(keys) - 1)])[0])
        question = Question("\n\n".join(texts), [], answer, columns, place)
        example = Example(record.place.row, sequences, question=question)
        entries.append(Entry(example, any(cuts), (key, key, whole), prompt=(clipped("\n".join(texts)), 0)))
    return entries


def _inputs(record: Texts, options: Options) -> list[tuple[str, ...]]:
    documents = [record.pair, *record.negatives] if record.pair else []
    if options.form != "queries":
        return [(record.text, each) for each in documents] or [(record.text,)]
    query, document = options.prompts
    return [((query if record.is_query else document) + record.text,), *((document + each,) for each in documents)]


class TextPass(SourcePass):
    """One pass over a source, as `tokenising.py` makes for conversations."""

    def __init__(self, source: DataSource, store: StoreWriter, tokenizer: Any, options: Options) -> None:
        super().__init__(source, store, options)
        self._tokenizer = tokenizer

    def run(self) -> None:
        account, already_said, records = self.account, set(self._source.warnings), self._usable()
        if self._options.form == "relevance":
            records = _with_negatives(list(records), *self._options.random_negatives, account)
        while batch := list(islice(records, _RECORDS_PER_BATCH)):
            places = [self._where(record.place) for record in batch]
            entries = entries_of(batch, places, self._tokenizer, self._options)
            for record, place, entry in zip(batch, places, entries, strict=True):
                if entry.is_cut:
                    account.note("cut", place)
                if self._options.form == "classes":
                    _note_label(record, account)
            self._store.add(entries, {})
        account.highest_id = max(self._store.used_ids, default=0)
        account.notes += [each for each in self._source.warnings if each not in already_said]
        account.unused_columns = list(self._source.unused_columns)
        reading = self._source.reading
        if columns := [name for name in self._source.label_columns if name not in reading.verbatim]:
            account.verbatim_hint = reading.option_with("verbatim", *columns)
        self._store.finish(account)

    def _usable(self) -> Iterator[Texts]:
        for record in self._source.texts():
            self.account.rows += 1
            if isinstance(record, Texts):
                yield record
            else:
                self._reject(record)


def _note_label(record: Texts, account: Account) -> None:
    label, traits = record.label or [], account.label_traits
    traits.add("single" if record.pair is None else "pair")
    if isinstance(label, list):
        traits.add("list")
    elif math.isnan(number := number_in(label)):
        traits.add("word")
    elif not number.is_integer():
        traits.add("fraction")
    for name in label if isinstance(label, list) else [label]:
        if name in account.labels or len(account.labels) < MOST_LABELS:
            account.labels[name] = account.labels.get(name, 0) + 1
        else:
            traits.add("too_many")


def positives_by_query(records: Iterable[Texts]) -> dict[int, set[int]]:
    """By `text_key`, all that must not be a query's negative: its positives, and the query itself."""
    found: defaultdict[int, set[int]] = defaultdict(set)
    for record in records:
        is_positive = record.pair and (record.label is None or number_in(record.label) > 0)
        found[text_key(record.text)] |= {text_key(record.text), *([text_key(record.pair or "")] * bool(is_positive))}
    return found


def _with_negatives(records: list[Texts], count: int, seed: int, account: Account) -> Iterator[Texts]:
    """A reranker sees one query at a time, so a record without negatives gets other records' positives."""
    positives, chance, removed = positives_by_query(records), np.random.RandomState(seed), 0
    for record in records:
        taken = positives[text_key(record.text)]
        negatives = [each for each in record.negatives if text_key(each) not in taken]
        removed += len(record.negatives) - len(negatives)
        if not negatives and record.label is None:
            drawn = (records[index].pair or "" for index in chance.randint(len(records), size=_DRAWS * count))
            negatives = list(dict.fromkeys(islice((each for each in drawn if text_key(each) not in taken), count)))
        yield replace(record, negatives=negatives)
    if records and all(not each.negatives and number_in(each.label or "") == 1 for each in records):
        account.notes.append(
            "Every pair has the score 1, so none is ranked below another. To have negatives drawn, add --columns "
            "unused=NAME for the scores' column."
        )
    if removed:
        account.notes.append(f"{removed:,} negatives are left out, since each is also a positive of its query.")
