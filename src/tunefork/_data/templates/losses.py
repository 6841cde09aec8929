"""Finding the messages and tool calls that a chat template would leave out.

Users' text cannot be searched for, since a template may escape it and a short one occurs by chance. So each text is
replaced by a numbered probe, and the conversation is rendered once more.
"""

import re
from collections.abc import Iterator
from typing import Any

from tunefork._data.schema.messages import REASONING_KEYS, Message
from tunefork._data.templates.rendering import PROBE, ChatTemplateError, Renderer, Tools

_NUMBERED = re.compile(rf"{PROBE}(\d+)x")
_SHAPES_KEPT = 1000


class LossCheck:
    def __init__(self, render: Renderer) -> None:
        self._render = render
        self._passed: dict[str, bool] = {}

    def __call__(self, messages: list[Message], replies: list[int], tools: Tools) -> bool:
        """Refuses what the template never writes. True if it drops something only once later messages follow.

        `replies` are the messages that are trained, each under its own prompt.
        """
        owners: list[tuple[int, str]] = []
        probed = [dict(_probed(message, index, owners)) for index, message in enumerate(messages)]
        shape = repr([probed, replies, bool(tools)])
        if shape not in self._passed:
            if len(self._passed) >= _SHAPES_KEPT:
                self._passed.clear()
            self._passed[shape] = self._check(probed, owners, replies, tools)
        return self._passed[shape]

    def _check(self, probed: list[Message], owners: list[tuple[int, str]], replies: list[int], tools: Tools) -> bool:
        written: dict[int, set[int] | None] = {}

        def is_in(number: int, last: int) -> bool | None:
            """None where the template fails on the conversation up to the message `last`."""
            if last not in written:
                text = self._render.attempt(probed[: last + 1], tools, ask=probed[last]["role"] != "assistant")
                written[last] = set(map(int, _NUMBERED.findall(text))) if text else None
            found = written[last]
            return None if found is None else number in found

        shortens, end = False, len(probed) - 1
        for number, (index, part) in enumerate(owners):
            if is_in(number, end) is not False:
                continue
            reply = next((at for at in replies if at >= index), end)
            if is_in(number, reply) or (index < reply and reply in replies and is_in(number, reply - 1)):
                continue
            if index in replies or not is_in(number, index):
                raise ChatTemplateError(f"leaves out {part} of message {index + 1} ({probed[index]['role']})")
            shortens = True
        return shortens


def _probed(message: Message, index: int, owners: list[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    """Adds to `owners`, for each probe, its message and what it stands for."""

    def probe(value: Any, part: str) -> Any:
        if isinstance(value, dict):
            return {key: probe(item, part) for key, item in value.items()}
        if isinstance(value, list):
            return [probe(item, part) for item in value]
        owners.append((index, part))
        return f"{PROBE}{len(owners) - 1}x"

    def probed_call(call: dict[str, Any], number: int) -> dict[str, Any]:
        function = {key: probe(call["function"][key], f"tool call {number}") for key in ("name", "arguments")}
        return {**call, "function": function}

    for key, value in message.items():
        if key == "content" and value.strip():
            yield key, probe(value, "the text")
        elif key == "tool_calls":
            yield key, [probed_call(call, number) for number, call in enumerate(value, 1)]
        elif key not in (*REASONING_KEYS, "images"):
            yield key, value
