"""One pass over the data. Rows wait in a file, and only digests and hashed words stay in memory."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from tunefork._core.phases import phase
from tunefork._data.keys import Wording
from tunefork._data.problems import BadRecordError, BadRow, Place, refusal_of
from tunefork._data.schema.nesting import Values
from tunefork._data.schema.records import Conversation, Pair, Record
from tunefork._data.schema.texts import Texts
from tunefork._data.similarity import joined, similar_pairs
from tunefork._data.sources import DataSource
from tunefork._data.splitting import group_keys
from tunefork._data.store import KEYS
from tunefork._data.words import Indices, Words, clipped
from tunefork._split.rows import identity_of, labels_of, line_of, moved, rows_and_records, wording_in

# Answers are labels if they are this few and this short, and most of them recur.
_MOST_LABELS, _LONGEST_LABEL, _RECORDS_A_LABEL = 1000, 100, 3
_FACTS = np.dtype([("keys", KEYS), *[(name, "<u8") for name in ("question", "answer", "label", "file", "line", "row")]])


class Survey:
    """The records that are kept, numbered in their order."""

    def __init__(
        self, sources: Sequence[DataSource], as_prompts: bool, skip_bad_rows: bool, out: Path, rows: TextIO, log: TextIO
    ) -> None:
        """Writes each kept row to `rows`, and each dropped one to `log`."""
        self.read = self.duplicates = self.bad = 0
        self.is_uniform = True
        """All rows have the same columns, and none had to change."""
        self._reading, self._skips, self._out, self._rows, self._log = sources[0].reading, skip_bad_rows, out, rows, log
        self._facts = array("Q")
        self._files: list[Path] = []
        self._labels: dict[str, int] | None = {}
        self._firsts: dict[bytes, int] = {}
        self._columns: set[str] | None = None
        with phase("reading the data, record", count_done=lambda: self.read):
            self._words = Words.of(text for source in sources for text in self._texts(source, as_prompts))
        self._firsts.clear()
        self.facts = np.frombuffer(self._facts, _FACTS)
        # As in training, the whole record decides where its prompt names a task, such as "Write a poem".
        self._keys = group_keys(self.facts["keys"], KEYS.names)
        self._names_task = self._keys == self.facts["keys"]["whole"]

    def __len__(self) -> int:
        return len(self._facts) * 8 // _FACTS.itemsize

    def place(self, index: int) -> str:
        end = (index + 1) * _FACTS.itemsize // 8
        file, line, row = self._facts[end - 3 : end]
        return _spelled(Place(self._files[file], line, row))

    @phase("looking for near-duplicates")
    def groups(self) -> Indices:
        """Records with equal or similar prompts have the same number."""
        _, firsts, which = np.unique(self._keys, return_index=True, return_inverse=True)
        prompts, answers = self._words[0::2], self._words[1::2]
        # A record's answers follow its prompt in the array.
        texts = replace(prompts, lengths=prompts.lengths + answers.lengths * self._names_task)
        return joined(firsts[which], similar_pairs(texts))

    def labels(self) -> tuple[list[str], Indices]:
        """Their names, and each record's. Without names, all records have the label 0."""
        if self._labels and 1 < len(self._labels) <= max(2, len(self) / _RECORDS_A_LABEL):
            return list(self._labels), self.facts["label"].astype(np.int64)
        return [], np.zeros(len(self), np.int64)

    def conflicts(self) -> list[list[int]]:
        """The records of each question that has more than one answer."""
        questions, answers = self.facts["question"], self.facts["answer"]
        _, firsts, which = np.unique(questions, return_index=True, return_inverse=True)
        first = firsts[which]
        found = np.flatnonzero(np.isin(first, first[(answers != answers[first]) & ~self._names_task]))
        found = found[np.argsort(first[found], kind="stable")]
        return [each.tolist() for each in np.split(found, np.flatnonzero(np.diff(first[found])) + 1) if len(each)]

    def _texts(self, source: DataSource, as_prompts: bool) -> Iterator[tuple[str, int]]:
        """Two for each kept record: its prompt, and its answers."""
        for row, record in rows_and_records(source, as_prompts):
            self.read += 1
            if isinstance(record, BadRow):
                self._reject(record, row)
                continue
            try:
                wording = wording_in(record)
            except BadRecordError as error:
                self._reject(BadRow(record.place, str(error)), row)
                continue
            if self._keep(row, record, wording):
                yield from ((clipped("\n".join(each)), wording.image_key) for each in (wording.prompt, wording.answers))

    def _keep(self, given: Values, record: Record | Texts, wording: Wording) -> bool:
        row, place, index = moved(given, record, self._reading, self._out), record.place, len(self)
        if (first := self._firsts.setdefault(identity_of(row, self._reading), index)) != index:
            self.duplicates += 1
            self._note(place, f"a duplicate of {self.place(first)}", given)
            return False
        self._columns = self._columns or set(row)
        self.is_uniform &= row is given and row.keys() == self._columns
        if place.path not in self._files[-1:]:
            self._files.append(place.path)
        question, answers = _question_and_answer(record, wording)
        self._facts.extend([*wording.keys(), wording.key(question), wording.key(answers), self._label(record, answers)])
        self._facts.extend([len(self._files) - 1, place.line, place.row])
        self._rows.write(line_of(row, self._reading) + "\n")
        return True

    def _label(self, record: Record | Texts, answers: list[str]) -> int:
        name = "\n".join(answers).strip()
        if self._labels is None or isinstance(record, Pair) or len(name) > _LONGEST_LABEL:
            self._labels = None
            return 0
        number = self._labels.setdefault(name, len(self._labels))
        if number >= _MOST_LABELS:
            self._labels = None
        return number

    def _reject(self, bad: BadRow, row: Values) -> None:
        if not self._skips:
            raise refusal_of(bad)
        self.bad += 1
        self._note(bad.place, f"a bad row: {bad.cause}", row)

    def _note(self, place: Place, reason: str, row: Values) -> None:
        entry: dict[str, Any] = {"place": _spelled(place), "reason": reason, "row": row or None}
        self._log.write(line_of(entry, self._reading) + "\n")


def _spelled(place: Place) -> str:
    return f"{place.path}, {place}"


def _question_and_answer(record: Record | Texts, wording: Wording) -> tuple[list[str], list[str]]:
    """Where replies are judged, a prompt may have many. There the question is how good they are.

    A query may have many documents in the same way.
    """
    if isinstance(record, Texts):
        return [record.text, record.pair or ""], labels_of(record)
    if isinstance(record, Pair):
        return [*wording.context, *sorted(wording.answers)], wording.answers
    if isinstance(record, Conversation) and record.label is not None:
        return [*wording.context, *wording.answers], ["good" if record.label else "bad"]
    return wording.context, wording.answers
