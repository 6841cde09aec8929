"""A row's cells as a document, a conversation or a pair."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tunefork._data.problems import BadRecordError, Place, kind_of
from tunefork._data.schema.columns import (
    MESSAGES,
    PAIR,
    PROMPT,
    PROMPT_COMPLETION,
    TEXT,
    Layout,
    columns_option,
    plain_name,
)
from tunefork._data.schema.messages import (
    Message,
    as_text,
    is_transcript,
    plain_calls,
    read_history,
    read_messages,
    read_tools,
    read_transcript,
    reads_as_text,
)
from tunefork._data.schema.nesting import path_to_text
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import Conversation, Document, Pair, Prompt
from tunefork._data.schema.unread import is_bad_verdict, label_of, refuse_unread_in_calls

_Cells = dict[str, tuple[Any, str]]
"""The value and the column of each role."""


def read_record(place: Place, values: Mapping[str, Any], layout: Layout) -> Document | Conversation | Pair:
    # An optional column that is empty counts as absent.
    cells = {
        role: (values[column], column)
        for role, column in layout.columns.items()
        if role in layout.shape.required or role == "label" or values[column] not in (None, "", [])
    }
    if layout.shape is TEXT:
        return Document(place, _text(*cells["text"]), layout.columns["text"])
    if layout.shape is PROMPT:
        return _unanswered(place, cells, layout)
    if layout.shape is PAIR:
        return _pair(place, cells, layout)
    if layout.shape is MESSAGES:
        turns = read_messages(*cells["messages"])
        context = _last_exchange_start(turns) if "label" in cells else 0
        conversation = _conversation(place, cells, turns[:context], turns[context:], None)
    else:
        conversation = _completed(place, cells, "completion", layout)
    if "label" not in cells:
        return conversation
    hint = _hint(layout, {role: layout.columns[role] for role in layout.shape.required})
    return replace(conversation, label=_label(*cells["label"], hint), sft_hint=hint)


def _completed(place: Place, cells: _Cells, role: str, layout: Layout) -> Conversation:
    """The prompt, followed by the reply in the cell of `role`."""
    prompt, reply = cells["prompt"][0], cells[role][0]
    if is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:") and isinstance(reply, str):
        earlier = read_transcript(prompt)[:-1]
        replies = read_transcript(prompt + reply)[len(earlier) :]
        return _conversation(place, cells, earlier, replies, prompt.rstrip() + " " if len(replies) == 1 else None)
    turns = _prompt(cells)
    plain_prompt = None
    if not isinstance(prompt, list | dict) and not isinstance(reply, list | dict):
        plain_prompt = turns[0]["content"] + ("\n" if layout.is_instruction else "")
    replies, prefill = _turns(*cells[role], role="assistant"), ""
    if layout.has_prefills and "messages" not in cells and _is_continued(turns, replies):
        *turns, begun = turns
        prefill = begun["content"]
        replies[0] = {**begun, "weight": 1, **replies[0], "content": prefill + replies[0]["content"]}
    conversation = _conversation(place, cells, turns, replies, plain_prompt)
    return replace(conversation, prefill=prefill) if prefill else conversation


def _is_continued(prompt: list[Message], replies: list[Message]) -> bool:
    """A prompt that ends in words of the assistant has begun the reply."""
    if len(prompt) < 2 or not replies or "tool_calls" in prompt[-1] or not replies[0].get("weight", 1):
        return False
    return bool(prompt[-1]["role"] == replies[0]["role"] == "assistant")


def _unanswered(place: Place, cells: _Cells, layout: Layout) -> Conversation:
    """The prompt, followed by an empty reply unless it ends with one."""
    conversation = _completed(place, {**cells, "completion": ("", "")}, "completion", layout)
    *prompt, _ = conversation.messages
    return (
        replace(conversation, messages=prompt, replies=[])
        if prompt and prompt[-1]["role"] == "assistant"
        else conversation
    )


def _conversation(
    place: Place, cells: _Cells, prompt: list[Message], rest: list[Message], plain_prompt: str | None
) -> Conversation:
    opening = [{"role": "system", "content": _text(*cells["system"])}] if "system" in cells else []
    if opening and any(message["role"] == "system" for message in prompt + rest):
        if (prompt + rest)[0]["content"] != opening[0]["content"]:
            raise BadRecordError(f"it has both a system message and the column {cells['system'][1]!r}. Keep one.")
        opening = []
    history = read_history(*cells["history"]) if "history" in cells else []
    # A label or a preference judges the last reply, not the exchanges before it.
    if "label" in cells or "chosen" in cells:
        history, prompt = [], history + prompt
        plain_prompt = None if "history" in cells else plain_prompt
    tools = (read_tools(*cells["tools"]) or None) if "tools" in cells else None
    messages = opening + history + [{**message, "weight": 0} for message in prompt] + rest
    weights = [message.pop("weight", 1) for message in messages]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and weights[index]]
    return Conversation(place, messages, replies, tools, None if opening or history or tools else plain_prompt)


def _pair(place: Place, cells: _Cells, layout: Layout) -> Pair:
    if "messages" in cells:
        cells["prompt"] = read_messages(*cells["messages"]), cells["messages"][1]
    sides = [_whole_conversation(*cells[role]) for role in PAIR.required]
    if all(sides):
        chosen, rejected = _part_conversations(place, cells, *sides)
        hint = {"messages": layout.columns["chosen"]}
    elif any(sides):
        raise BadRecordError("one of chosen and rejected holds the prompt, and the other only a reply.")
    elif "prompt" in cells:
        chosen, rejected = (_completed(place, cells, role, layout) for role in PAIR.required)
        hint = {"prompt": cells["prompt"][1], "completion": layout.columns["chosen"]}
    else:
        chosen, rejected = _part_texts(place, cells, layout)
        hint = {"text": layout.columns["chosen"]}
    return Pair(place, chosen, rejected, _hint(layout, hint), margin=cells.get("margin", [None])[0])


def holds_prompt(side: object, column: str) -> bool:
    return bool(_whole_conversation(side, column))


def _whole_conversation(value: object, column: str) -> list[Message]:
    """One side's messages if they begin with the prompt; otherwise none."""
    turns = read_messages(value, column) if isinstance(value, list) or is_transcript(value) else []
    return turns if turns and turns[0]["role"] != "assistant" else []


def _part_conversations(
    place: Place, cells: _Cells, chosen: list[Message], rejected: list[Message]
) -> list[Conversation]:
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest - 1)
    if not shared or any(side[shared]["role"] != "assistant" for side in (chosen, rejected)):
        raise BadRecordError(
            f"chosen and rejected must share a prompt and part at a reply, but they part at message {shared + 1}."
        )
    # A prompt column beside whole conversations usually repeats their first question.
    said = "".join(message["content"] for message in chosen[:shared])
    given = (_whole_conversation(*cells["prompt"]) or _prompt(cells)) if "prompt" in cells else []
    unsaid = [turn for turn in given if turn["content"].strip() not in said]
    if any(turn["role"] != "system" for turn in unsaid) and "messages" not in cells:
        raise BadRecordError(f"chosen and rejected begin with another prompt than the one in {cells['prompt'][1]!r}.")
    prompt = [turn for turn in unsaid if turn["role"] == "system"] + chosen[:shared]
    text, plain_prompt = cells["chosen"][0], None
    if is_transcript(text) and len(prompt) == shared == len(chosen) - 1 == len(rejected) - 1:
        plain_prompt = "".join(text.rpartition("\n\nAssistant:")[:2]) + " "
    return [_conversation(place, cells, prompt, side[shared:], plain_prompt) for side in (chosen, rejected)]


def _part_texts(place: Place, cells: _Cells, layout: Layout) -> list[Conversation]:
    """Two texts whose prompt is the words that both begin with."""
    if layout.unknown_column:
        raise BadRecordError(
            f"the pair has no prompt. Name it, as in {columns_option({'prompt': layout.unknown_column})}, or if both "
            f"texts begin with it, add {columns_option({role: layout.columns[role] for role in PAIR.required})}"
        )
    texts = [_text(*cells[role]) for role in PAIR.required]
    common = os.path.commonprefix(texts)  # noqa: RUF071
    prompt = common[: max(common.rfind(" "), common.rfind("\n") + 1, 0)]
    if not prompt.strip() or "prompt" in layout.columns:
        raise BadRecordError("the pair has no prompt, either in a column or at the start of both texts.")
    question = [{"role": "user", "content": prompt}]
    return [
        _conversation(place, cells, question, [{"role": "assistant", "content": text[len(prompt) :]}], prompt)
        for text in texts
    ]


def _last_exchange_start(turns: list[Message]) -> int:
    """Where the turns begin that answer the last question to be answered."""
    last_reply = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)
    return max((index + 1 for index, turn in enumerate(turns[:last_reply]) if turn["role"] == "user"), default=0)


def _label(value: object, column: str, hint: str) -> bool:
    if (label := label_of(value)) is None:
        raise BadRecordError(
            f"{column!r} is {value!r:.60}, but must be true (a good reply) or false. To train without it, add {hint}"
        )
    return label


def _hint(layout: Layout, columns: dict[str, str]) -> str:
    """The option that reads these columns, and keeps the context that the user had to name."""
    return columns_option(columns | layout.named_context)


def _prompt(cells: _Cells) -> list[Message]:
    if "input" not in cells:
        return _turns(*cells["prompt"], role="user")
    parts = _text(*cells["prompt"]), _text(*cells["input"])
    return [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]


def _turns(value: object, column: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return read_messages(value, column)
    if isinstance(value, dict) and {"role", "from"} & value.keys():
        return read_messages([value], column)
    return [{"role": role, "content": _text(value, column)}]


def _text(value: object, column: str) -> str:
    if isinstance(value, dict | list) and value:
        path = path_to_text(column, value)
        raise BadRecordError(f"{column!r} is {kind_of(value)}, but must be text. --columns takes a path, as in {path}.")
    return as_text(value, repr(column))


def read_prompt(place: Place, values: Mapping[str, Any], layout: Layout, reading: Reading) -> Prompt | Document:
    roles = {role: column for role, column in layout.columns.items() if role != "label"}
    shape = layout.shape
    # An answer may be anything that a reward understands, such as a list of those that are accepted.
    if shape is PROMPT_COMPLETION and not _is_reply(values[roles["completion"]]):
        shape = PROMPT
    record = read_record(place, values, replace(layout, shape=shape, columns=roles))
    if isinstance(record, Document):
        return record
    whole = record.chosen if isinstance(record, Pair) else record
    refuse_unread_in_calls(whole, reading)
    reply = whole.messages[-1] if whole.messages and whole.messages[-1]["role"] == "assistant" else None
    end = whole.replies[0] if shape is PAIR and whole.replies else len(whole.messages) - (reply is not None)
    asked = replace(whole, messages=whole.messages[:end], replies=[])

    answer = reply["content"].removeprefix(whole.prefill) if reply else ""
    calls = reply.get("tool_calls") if reply else None
    if shape is not layout.shape:
        calls = values[roles["completion"]]
    beside = values[layout.answer_beside_messages] if layout.answer_beside_messages else None
    if reads_as_text(beside):
        answer = str(beside)
    own_column = roles.get("prompt", roles.get("messages"))
    columns = {column: value for column, value in values.items() if column != own_column}
    # A label judges the last message, so an answer beside that stands.
    is_judged = layout.shape in (MESSAGES, PROMPT_COMPLETION) and not (reply and reads_as_text(beside))
    is_untrained = bool(reply) and len(whole.messages) - 1 not in whole.replies
    if is_judged and (mark := _bad_mark(values, layout, reading, is_untrained)):
        if reading.needs_answer:
            raise BadRecordError(
                f"{mark!r} marks its reply as bad, so the reward has no answer to compare with. "
                f"If that is no verdict on the reply, add {reading.option_with('unused', mark)}"
            )
        answer, calls = "", None
        columns |= {column: None for column in columns if plain_name(column) == "answer"}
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
        columns=columns,
        sft_hint=columns_option(hint | layout.named_context),
        tool_calls=_calls_in(calls),
    )


def _bad_mark(values: Mapping[str, Any], layout: Layout, reading: Reading, is_untrained: bool) -> str | None:
    """The column or the key that says that the record's reply is not to be imitated."""
    label, set_aside = layout.columns.get("label"), layout.unread_label
    marks = [name for name, value in values.items() if is_bad_verdict(name, value) and name not in reading.asked]
    marks += [label] if label and label_of(values[label]) is False else []
    # Where --columns has set the label aside, a 0 may be the number of a class.
    marks += [set_aside] if set_aside and str(values[set_aside]).strip().lower() in ("false", "bad") else []
    marks += ["weight"] if is_untrained else []
    return next((mark for mark in marks if mark not in reading.unused), None)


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
