"""Records as prompts, one at a time, so that memory does not grow with the file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Example, Image
from tunefork._data import Options
from tunefork._data.account import Event
from tunefork._data.forms import Prompts
from tunefork._data.problems import BadRecordError, BadRow
from tunefork._data.schema.images import without_bytes
from tunefork._data.schema.records import Prompt, Record
from tunefork._data.sources import DataSource
from tunefork._data.suitability import objection
from tunefork._data.tokenising import refusal_of
from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    example: Example | None
    problem: str = ""
    """Why there is no example."""
    images: tuple[Image, ...] = ()
    """The processor finds an image only while something holds it."""


class PromptReader:
    def __init__(self, sources: Sequence[DataSource], model: ModelSource, options: Options) -> None:
        self._sources, self._options = sources, options
        self.form = Prompts(model.tokenizer, model.stop_ids, options, model.processor)
        for source in sources:
            source.read_for(model_takes_images=bool(model.processor))

    def __iter__(self) -> Iterator[Row]:
        """One for every record, also for those that cannot be answered."""
        records = chain.from_iterable(source.records(as_prompts=True) for source in self._sources)
        return (self._row(number, record) for number, record in enumerate(records))

    def _row(self, number: int, record: Record | BadRow) -> Row:
        if isinstance(record, BadRow):
            if not self._options.skip_bad_rows:
                raise refusal_of(record)
            return Row(
                without_bytes(record.values) if isinstance(record.values, dict) else {},
                None,
                f"{record.place}: {record.cause}",
            )
        if not isinstance(record, Prompt):
            raise RefusedError(str(BadRow(record.place, objection(record, "prompts") or "")))
        try:
            if turns := self.form.write(record.conversation):
                self.form.writer.refuse_losses(record.conversation)
        except BadRecordError as error:
            return self._row(number, BadRow(record.place, str(error), record.row))
        events: list[Event] = []
        place, columns = f"{record.place.path.name}, {record.place}", without_bytes(record.row or {})
        if entries := self.form.entries(record, place, [self.form.encode(turns)], events.append):
            return Row(columns, replace(entries[0].example, row=number), images=turns[0].images)
        is_long = events == ["long_prompt"]
        return Row(columns, None, f"the prompt is over {self._options.max_length} tokens." if is_long else "no prompt.")
