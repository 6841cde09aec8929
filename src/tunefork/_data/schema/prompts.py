"""A row of any shape as a prompt to sample from, with what a reward may know of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunefork._data.problems import BadRecordError, Place
from tunefork._data.schema.columns import PAIR, PROMPT, PROMPT_COMPLETION, Layout, columns_option
from tunefork._data.schema.messages import is_transcript, plain_calls, reads_as_text
from tunefork._data.schema.nesting import path_to_text
from tunefork._data.schema.records import Document, Pair, Prompt
from tunefork._data.schema.shapes import holds_prompt, read_record


def read_prompt(place: Place, values: Mapping[str, Any], layout: Layout) -> Prompt | Document:
    roles = {role: column for role, column in layout.columns.items() if role != "label"}
    shape = layout.shape
    # An answer may be anything that a reward understands, such as a list of those that are accepted.
    if shape is PROMPT_COMPLETION and not _is_reply(values[roles["completion"]]):
        shape = PROMPT
    record = read_record(place, values, replace(layout, shape=shape, columns=roles))
    if isinstance(record, Document):
        return record
    whole = record.chosen if isinstance(record, Pair) else record
    reply = whole.messages[-1] if whole.messages and whole.messages[-1]["role"] == "assistant" else None
    end = whole.replies[0] if shape is PAIR and whole.replies else len(whole.messages) - (reply is not None)
    asked = replace(whole, messages=whole.messages[:end], replies=[])

    answer = reply["content"].removeprefix(whole.prefill) if reply else ""
    calls = reply.get("tool_calls") if reply else None
    if shape is not layout.shape:
        calls = values[roles["completion"]]
    if layout.answer_beside_messages and reads_as_text(given := values[layout.answer_beside_messages]):
        answer = str(given)
    own_column = roles.get("prompt", roles.get("messages"))
    # Beside whole conversations, a prompt column only repeats a part of them.
    cell = values[own_column or roles["chosen"]]
    is_text = "messages" not in roles and reads_as_text(cell) and not is_transcript(cell)
    is_text &= shape is not PAIR or not holds_prompt(values[roles["chosen"]], roles["chosen"])
    spare = layout.unknown_column
    hint = {"prompt": own_column or "NAME", "completion": path_to_text(spare, values[spare]) if spare else "NAME"}
    return Prompt(
        place,
        asked,
        text=asked.messages[-1]["content"] if is_text else None,
        answer=answer if answer.strip() else None,
        columns={column: value for column, value in values.items() if column != own_column},
        sft_hint=columns_option(hint | layout.named_context),
        tool_calls=None if layout.is_legacy else _calls_in(calls),
    )


def _calls_in(value: object) -> list[dict[str, Any]] | None:
    """None for an answer of any other kind, which is left to the user's rewards."""
    try:
        return plain_calls(value if isinstance(value, list) else [value]) if isinstance(value, list | dict) else None
    except BadRecordError:
        return None


def _is_reply(value: object) -> bool:
    """Text, a message or a list of messages."""
    first = value[0] if isinstance(value, list) and value else value
    return reads_as_text(value) or (isinstance(first, dict) and bool({"role", "from"} & first.keys()))
