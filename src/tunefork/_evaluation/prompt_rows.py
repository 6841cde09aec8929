"""The records of `predict` as rows to answer, and what an answer is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Example, Image, Score, TokenSequence, Transcript
from tunefork._data import Options
from tunefork._data.account import Event
from tunefork._data.forms import Prompts
from tunefork._data.problems import BadRecordError, BadRow, refusal_of
from tunefork._data.schema.images import says_something, sources_of, without_bytes
from tunefork._data.schema.records import Conversation, Prompt, Record
from tunefork._data.sources import DataSource, objection
from tunefork._data.store import Entry

if TYPE_CHECKING:
    from tunefork._models.source import ModelSource

# On the low side, so that a limit which is made from it has room.
_BYTES_A_TOKEN = 2
_NO_TOKENS = TokenSequence(np.zeros(0, np.int32), np.zeros(0, bool))


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    place: str
    examples: Sequence[Example] = ()
    """The last asks for the record's reply, and any others for its earlier turns."""
    problem: str = ""
    """Why there is no example."""
    asked: Conversation | None = None
    images: tuple[Image, ...] = ()
    """The processor finds an image only while something holds it."""
    answer_tokens: int = 0


class Sample(NamedTuple):
    """One reply. It has a `score`, which holds its text, or else an `error`."""

    score: Score | None
    transcript: Transcript | None = None
    error: str = ""

    @property
    def keys(self) -> dict[str, Any]:
        """As a line of predictions has it."""
        if not self.score or not self.score.response:
            return {"prediction": None, "error": self.error}
        found = {
            "cut_off": self.score.response.is_cut_off,
            "tool_calls": self.score.response.tool_calls,
            "episode": self.transcript and self.transcript.messages,
            "scores": self.score.by_reward,
        }
        return {"prediction": self.score.text} | {name: value for name, value in found.items() if value}


class Answer(NamedTuple):
    row: Row
    # What its line has beside the record's columns, beginning with `prediction`.
    keys: dict[str, Any]
    # Those that --keep chooses from.
    samples: Sequence[Sample] = ()


# The step that turns rows into lines. It answers every row, in order, and gives a part whenever one can be written.
Answering = Callable[[Iterator[Row]], Iterator[list[Answer]]]


def answer_of(row: Row, groups: Sequence[Sequence[Sample]]) -> Answer:
    """From the samples for each of the row's examples."""
    if not groups:
        return Answer(row, {"prediction": None, "error": row.problem})
    *earlier, last = (
        group[0].keys | ({"samples": [each.keys for each in group]} if len(group) > 1 else {}) for group in groups
    )
    return Answer(row, last | {"earlier_turns": earlier}, groups[-1])


class RowSource(Protocol):
    def __iter__(self) -> Iterator[Row]: ...

    def warnings(self) -> list[str]: ...


class Rows(ABC):
    def __init__(self, sources: Sequence[DataSource], options: Options, takes_images: bool) -> None:
        self._sources, self._options = sources, options
        for source in sources:
            source.read_for(takes_images)

    def __iter__(self) -> Iterator[Row]:
        """One for every record, also for those that cannot be answered."""
        records = chain.from_iterable(source.records(as_prompts=True) for source in self._sources)
        return (self._row(number, record) for number, record in enumerate(records))

    def warnings(self) -> list[str]:
        return [each for source in self._sources for each in source.warnings]

    def _row(self, number: int, record: Record | BadRow) -> Row:
        place = f"{record.place.path.name}, {record.place}"
        if isinstance(record, BadRow):
            if not self._options.skip_bad_rows:
                raise refusal_of(record)
            columns = without_bytes(record.values) if isinstance(record.values, dict) else {}
            return Row(columns, place, (), f"{record.place}: {record.cause}")
        if not isinstance(record, Prompt):
            raise RefusedError(str(BadRow(record.place, objection(record, "prompts") or "")))
        events: list[Event] = []
        try:
            entries, images = self._entries(record, place, events.append)
        except BadRecordError as error:
            return self._row(number, BadRow(record.place, str(error), record.row))
        columns = without_bytes(record.row or {})
        if entries:
            examples = [replace(each.example, row=number) for each in entries]
            longest = max(each.answer_tokens for each in entries)
            return Row(columns, place, examples, "", record.conversation, images, longest)
        too_long = f"the prompt is over {self._options.max_length} tokens."
        return Row(columns, place, (), too_long if events == ["long_prompt"] else "no prompt.")

    @abstractmethod
    def _entries(
        self, record: Prompt, place: str, note: Callable[[Event], None]
    ) -> tuple[list[Entry], tuple[Image, ...]]: ...


class PromptReader(Rows):
    """For a local model, whose examples hold the prompts' tokens."""

    def __init__(self, sources: Sequence[DataSource], model: "ModelSource", options: Options) -> None:
        super().__init__(sources, options, bool(model.processor))
        self.form = Prompts(model.tokenizer, model.stop_ids, options, model.processor)

    def warnings(self) -> list[str]:
        return [*super().warnings(), *self.form.writer.notes()]

    def _entries(
        self, record: Prompt, place: str, note: Callable[[Event], None]
    ) -> tuple[list[Entry], tuple[Image, ...]]:
        if turns := self.form.write(record.conversation):
            self.form.writer.refuse_losses(record.conversation)
        return self.form.entries(record, place, [self.form.encode(turns)], note), turns[-1].images if turns else ()


class _Untokenised(Prompts):
    """The same questions as a local model gets."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def sequences(self, side: Conversation) -> list[TokenSequence]:
        return [_NO_TOKENS] * (len(self._earlier_turns(side)) + 1) if any(map(says_something, side.messages)) else []

    def _length_of_answer(self, question: Any) -> int:
        return len(f"{question.answer or ''}{question.tool_calls or ''}".encode(errors="replace")) // _BYTES_A_TOKEN


class MessageReader(Rows):
    """For a server, which takes messages."""

    def __init__(self, sources: Sequence[DataSource], options: Options) -> None:
        super().__init__(sources, options, takes_images=False)
        self._form = _Untokenised(options)

    def _entries(
        self, record: Prompt, place: str, note: Callable[[Event], None]
    ) -> tuple[list[Entry], tuple[Image, ...]]:
        asked = record.conversation
        if sources_of(asked.messages):
            raise BadRecordError("it has an image, and --endpoint sends only text. Use a local model.")
        if asked.prefill:
            raise BadRecordError("its prompt begins the reply, which --endpoint cannot continue. Use a local model.")
        return self._form.entries(record, place, [self._form.sequences(asked)], note), ()
