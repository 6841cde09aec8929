"""A file's records, checked and brought to one of two forms. No tokenizer is needed yet."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefork._data.columns import MESSAGES, TEXT, ColumnChooser, Layout
from tunefork._data.json_files import read_json_file
from tunefork._data.messages import Message, as_text, read_history, read_messages, read_tools
from tunefork._data.problems import BadRecordError, Place, kind_of, refusing_at
from tunefork._errors import RefusedError


@dataclass(frozen=True, slots=True)
class Document:
    place: Place
    text: str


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


Record = Document | Conversation | Pair


@dataclass(frozen=True)
class Records:
    path: Path
    items: list[Document | Conversation]

    def __len__(self) -> int:
        return len(self.items)


def read_records(path: Path, columns: Mapping[str, str] | None = None) -> Records:
    """Every record in the file; `columns` maps roles to the columns that play them."""
    chooser = ColumnChooser(columns)
    items = []
    for place, values in read_json_file(path):
        with refusing_at(place):
            if not isinstance(values, dict):
                raise BadRecordError(f"the record is {kind_of(values)}, but must be an object with named columns.")
            items.append(read_record(place, values, chooser.layout(tuple(values))))
    if not items:
        raise RefusedError(f"{path} holds no records.")
    return Records(path, items)


def read_record(place: Place, values: Mapping[str, Any], layout: Layout) -> Document | Conversation:
    # Each role as (value, column). An optional column that is empty counts as absent.
    cells = {
        role: (values[column], column)
        for role, column in layout.columns.items()
        if role in layout.shape.required or values[column] not in (None, "", [])
    }
    if layout.shape is TEXT:
        return Document(place, _text(*cells["text"]))

    messages = [{"role": "system", "content": _text(*cells["system"])}] if "system" in cells else []
    tools = (read_tools(*cells["tools"]) or None) if "tools" in cells else None
    if layout.shape is MESSAGES:
        prompt, completion = [], read_messages(*cells["messages"])
    else:
        messages += read_history(*cells["history"]) if "history" in cells else []
        prompt, completion = _prompt(cells), _turns(*cells["completion"], role="assistant")
    if "system" in cells and any(message["role"] == "system" for message in prompt + completion):
        raise BadRecordError(f"it has both a system message and the column {cells['system'][1]!r}. Keep one.")

    plain_prompt = None
    if not messages and not tools and not any(isinstance(value, list) for value, _ in cells.values()):
        plain_prompt = prompt[0]["content"] + ("\n" if layout.is_instruction else "")
    messages += [{**message, "weight": 0} for message in prompt] + completion
    weights = [message.pop("weight", 1) for message in messages]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and weights[index]]
    return Conversation(place, messages, replies, tools, plain_prompt)


def _prompt(cells: Mapping[str, tuple[Any, str]]) -> list[Message]:
    if "input" not in cells:
        return _turns(*cells["prompt"], role="user")
    parts = _text(*cells["prompt"]), _text(*cells["input"])
    return [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]


def _turns(value: object, column: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return read_messages(value, column)
    return [{"role": role, "content": _text(value, column)}]


def _text(value: object, column: str) -> str:
    return as_text(value, repr(column))
