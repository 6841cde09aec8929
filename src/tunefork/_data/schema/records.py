"""The forms that every record is brought to. No tokenizer is needed yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tunefork._data.problems import Place
from tunefork._data.schema.messages import SYSTEM_ROLES, Message
from tunefork._data.schema.reading import Names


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
    prefill: str = ""
    """The prompt gives this much of the first of `replies`, or of the reply that it asks for."""
    template_args: Mapping[str, Any] | None = None
    unused_keys: Names = field(default_factory=Names, repr=False)
    """The keys of messages that the chat template need not read."""


@dataclass(frozen=True, slots=True)
class Pair:
    """Two ways to go on from one prompt. The `replies` of each are only the turns after it."""

    place: Place
    chosen: Conversation
    rejected: Conversation
    sft_hint: str = ""
    """The --columns option that reads the chosen side alone."""
    margin: Any = None
    """As the record has it. Only a reward model reads it."""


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
    tool_calls: list[dict[str, Any]] | None = None
    row: dict[str, Any] | None = None
    """Every column, as the file has it."""


Record = Document | Conversation | Pair | Prompt


def sides_of(record: Record) -> list[tuple[Document | Conversation, bool | None]]:
    """The record's texts or conversations, each with its label."""
    if isinstance(record, Pair):
        return [(record.chosen, True), (record.rejected, False)]
    if isinstance(record, Prompt):
        return [(record.conversation, None)]
    return [(record, record.label if isinstance(record, Conversation) else None)]


def with_context(
    record: Record,
    system: Message | None,
    template_args: Mapping[str, Any] | None,
    tools: list[dict[str, Any]] | None,
    default_tools: list[dict[str, Any]] | None,
) -> Record:
    """`tools` replace the record's own. The `system` message and `default_tools` are for a record without its own."""

    def changed(side: Conversation) -> Conversation:
        side = replace(side, template_args=template_args)
        if given := tools or (not side.tools and default_tools):
            side = replace(side, tools=given, plain_prompt=None)
        if not system or any(message["role"] in SYSTEM_ROLES for message in side.messages):
            return side
        replies = [index + 1 for index in side.replies]
        return replace(side, messages=[system, *side.messages], replies=replies, plain_prompt=None)

    return with_each_side(record, changed) if system or template_args or tools or default_tools else record


def with_each_side(record: Record, changed: Callable[[Conversation], Conversation]) -> Record:
    if isinstance(record, Pair):
        return replace(record, chosen=changed(record.chosen), rejected=changed(record.rejected))
    if isinstance(record, Prompt):
        return replace(record, conversation=changed(record.conversation))
    return changed(record) if isinstance(record, Conversation) else record
