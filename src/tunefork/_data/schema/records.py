"""The forms that every record is brought to. No tokenizer is needed yet."""

from dataclasses import dataclass
from typing import Any

from tunefork._data.problems import Place
from tunefork._data.schema.messages import Message


@dataclass(frozen=True, slots=True)
class Document:
    place: Place
    text: str
    column: str = "text"


@dataclass(frozen=True, slots=True)
class Conversation:
    place: Place
    messages: list[Message]
    replies: list[int]
    """Indices of the messages that the record asks to have trained."""
    tools: list[dict[str, Any]] | None
    plain_prompt: str | None
    """What precedes the one reply where there is no chat template; None if the record cannot do without one."""
    label: bool | None = None
    """Whether the replies are good, in data that judges them one by one."""
    sft_hint: str = ""
    """With a label: the --columns option that reads the record without it."""


@dataclass(frozen=True, slots=True)
class Pair:
    """Two ways to go on from one prompt. The `replies` of each are only the turns after it."""

    place: Place
    chosen: Conversation
    rejected: Conversation
    sft_hint: str = ""
    """The --columns option that reads the chosen side alone."""


@dataclass(frozen=True, slots=True)
class Prompt:
    place: Place
    conversation: Conversation
    """Up to where the model is asked. It has no `replies`."""
    text: str | None
    """The prompt, where the record has it as text."""
    answer: str | None
    columns: dict[str, Any]
    sft_hint: str
    """The --columns option that would name a reply."""


Record = Document | Conversation | Pair | Prompt


def sides_of(record: Record) -> list[tuple[Document | Conversation, bool | None]]:
    """The record's texts or conversations, each with its label."""
    if isinstance(record, Pair):
        return [(record.chosen, True), (record.rejected, False)]
    if isinstance(record, Prompt):
        return [(record.conversation, None)]
    return [(record, record.label if isinstance(record, Conversation) else None)]
