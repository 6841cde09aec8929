"""The prompts on which a GGUF file is checked: the run's own, and a few that any tokenizer could get wrong."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tunefork._commands.common.readings import open_sources
from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._data.problems import BadRecordError, BadRow, Place
from tunefork._data.schema.records import Conversation, Document, Record, sides_of
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.turns import Turn, TurnWriter

_RECORDS = 200
_LONGEST_DOCUMENT = 4000
_FIXED = (
    "What is 1234567 + 3.14159?  It's   spaced oddly,\n\n    and indented: x[10] = 2025;",
    "Translate: naïve café, Привет, 你好，世界。 DON'T stop at 100000 words.",  # noqa: RUF001
)


@dataclass(frozen=True)
class Case:
    place: str
    # What an engine is asked. None for a document.
    asked: Conversation | None
    prompt: str
    ids: list[int]
    reply_ids: list[int]


def cases_for(tokenizer: Any, stop_ids: frozenset[int], trained: TrainSettings | None) -> tuple[list[Case], str]:
    """And what follows a prompt where there is no chat template."""
    writer, encoder = TurnWriter(tokenizer, stop_ids), Encoder(tokenizer)
    cases = [case for record in _records(trained) if (case := _case(record, writer, encoder))]
    asked = next((case.asked for case in cases if case.asked), None)
    ending = "\n" if asked and asked.plain_prompt == asked.messages[-1]["content"] + "\n" else ""
    opening = [{"role": "system", "content": trained.system}] if trained and trained.system else []
    for number, text in enumerate(_FIXED):
        messages = [*opening, {"role": "user", "content": text}, {"role": "assistant", "content": _FIXED[0]}]
        fixed = Conversation(Place(Path("a fixed text"), 0, number), messages, [len(messages) - 1], None, text + ending)
        fixed = replace(fixed, template_args=trained.template_args if trained else None)
        cases += filter(None, [_case(fixed, writer, encoder)])
    return cases, ending


def _records(trained: TrainSettings | None) -> Iterator[Record]:
    try:
        for source in open_sources(trained, None)[: len(trained.data)] if trained else ():
            usable = (record for record in source.records() if not isinstance(record, BadRow))
            yield from islice(usable, -(-_RECORDS // len(trained.data)) if trained else 0)
    except RefusedError as error:
        warn(f"The export is checked on fixed texts alone, and not on the run's records. {error}")


def _case(record: Record, writer: TurnWriter, encoder: Encoder) -> Case | None:
    side, place = sides_of(record)[0][0], f"{record.place.path.name}, {record.place}"
    if isinstance(side, Document):
        turn = Turn(side.text[:_LONGEST_DOCUMENT], "", 0, is_templated=False)
        return Case(place, None, turn.prompt, encoder.prompts([turn])[0], []) if turn.prompt.strip() else None
    last = side.replies[-1] if side.replies else len(side.messages)
    asked = replace(side, messages=side.messages[:last], replies=[], prefill="")
    if not asked.messages or asked.messages[-1]["role"] == "assistant":
        return None
    try:
        turn, replies = writer.asking(asked), writer.turns(replace(side, replies=side.replies[-1:], prefill=""))
    except BadRecordError:
        return None  # The run skipped it too.
    reply_ids = [token for each in encoder.sequences(replies) for token in each.ids[each.trained].tolist()]
    return Case(place, asked, turn.prompt, encoder.prompts([turn])[0], reply_ids) if turn.prompt else None
