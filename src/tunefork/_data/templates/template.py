"""A chat template, asked where a reply begins and ends.

Boundaries come from comparing renderings, and from rendering a made-up exchange. Users' text is never searched for
role markers.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tunefork._data.problems import BadRecordError
from tunefork._data.schema.columns import columns_option
from tunefork._data.schema.images import text_only
from tunefork._data.schema.messages import REASONING_KEYS, Message
from tunefork._data.schema.reading import Names
from tunefork._data.schema.unread import further_keys, is_harmless_key
from tunefork._data.templates.markers import Ending, StopTokens
from tunefork._data.templates.rendering import ANSWER, CLOSE, OPEN, PROBE, QUESTION, ChatTemplateError, Renderer, Tools
from tunefork._data.templates.replies import ReplyWriter
from tunefork._data.templates.tool_preamble import ToolPreamble, preamble_for

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EMPTY_REASONING = (
    "The chat template opens a reasoning block for each reply, and some replies have no reasoning. "
    "They are trained to close the block at once, which teaches the model to answer without reasoning."
)
_SHORTENED = "The chat template leaves out parts of earlier messages once later ones follow, as it does in use."


class ChatTemplate:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stops: StopTokens, arguments: Mapping[str, Any] | None = None
    ) -> None:
        self._stops = stops
        self._render = Renderer(tokenizer, arguments)
        self._replies, self._check_losses = ReplyWriter(self._render), LossCheck(self._render)
        self._notes = [
            f"The chat template never reads its argument {name!r}, which so has no effect."
            for name in arguments or ()
            if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template))
        ]
        self.extended_source: str | None = None
        self._is_key_read: dict[tuple[str, str], bool] = {}

    def notes(self) -> list[str]:
        return [*self._notes, *([_EMPTY_REASONING] if self._replies.has_closed_empty_reasoning else [])]

    def extend_for(self, messages: list[Message], tools: Tools) -> None:
        """Put the preamble before the stock template, if this conversation needs it."""
        uses_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        if uses_tools and self._render.reads_only_parts and self._preamble.is_needed_for(messages, tools):
            raise ChatTemplateError(
                "has no form for tools, and cannot be given one, since it reads only lists of parts"
            )
        if uses_tools and self.extended_source is None and self._preamble.is_needed_for(messages, tools):
            self._render.prepend(self._preamble.source)
            self.extended_source = self._render.source()
            self._notes.append(self._preamble.note)

    def split(self, messages: list[Message], tools: Tools) -> tuple[str, str, int]:
        """The prompt that asks for the last message, that message's text up to its stop token, and the token."""
        prompt = self.ask(messages[:-1], tools)
        reply = self._replies.write(messages, tools, prompt)
        ending = self._ending(messages, tools, reply)
        return prompt, reply.removesuffix(ending.text), ending.stop_id

    def begun(self, messages: list[Message], tools: Tools, prefill: str) -> str:
        """The prompt for a reply to `messages`, and that reply as far as the `prefill` goes."""
        prompt = self.ask(messages, tools)
        if not prefill:
            return prompt
        if prefill.lstrip().startswith(OPEN) and CLOSE not in prefill:
            # A template would take unfinished reasoning for an answer.
            is_opened = prompt.rstrip().endswith(OPEN)
            return prompt + (prefill.lstrip().removeprefix(OPEN).lstrip() if is_opened else prefill)
        reply = self._replies.write([*messages, {"role": "assistant", "content": prefill + PROBE}], tools, prompt)
        return prompt + reply.rpartition(PROBE)[0]

    def refuse_losses(self, messages: list[Message], replies: list[int], tools: Tools) -> None:
        if self._check_losses(messages, replies, tools) and _SHORTENED not in self._notes:
            self._notes.append(_SHORTENED)

    def refuse_unread_keys(self, messages: list[Message], tools: Tools, unused: Names) -> None:
        """A message's further keys must be read by the template, be harmless, or be `unused` by the user's choice."""
        for index, message in enumerate(messages):
            for key in further_keys(message):
                if key in unused or self._reads_key(messages, index, key, tools):
                    continue
                if not is_harmless_key(key, message[key], message):
                    raise BadRecordError(
                        f"message {index + 1} has {key!r:.60}, which the chat template does not read. Put it in the "
                        f'"content", or to go without it, add {columns_option({"unused": key})}'
                    )
                if (note := f"The chat template does not read the key {key!r:.60} of messages.") not in self._notes:
                    self._notes.append(note)

    def _reads_key(self, messages: list[Message], index: int, key: str, tools: Tools) -> bool:
        if (kind := (messages[index]["role"], key)) not in self._is_key_read:
            bare = {name: value for name, value in messages[index].items() if name != key}
            without = [*messages[:index], bare, *messages[index + 1 :]]
            self._is_key_read[kind] = any(
                self._render.attempt(messages[:end], tools) != self._render.attempt(without[:end], tools)
                for end in (index + 1, len(messages))
            )
        return self._is_key_read[kind]

    def ask(self, messages: list[Message], tools: Tools) -> str:
        prompt = self._prompt(messages, tools)
        self._refuse_lost_prompt(messages, tools, prompt)
        return prompt

    def finish(self, messages: list[Message], tools: Tools) -> str:
        """The whole conversation, with all that the template writes after the last reply."""
        self.ask(messages[:-1], tools)  # For its refusals.
        return self._render(messages, tools)

    @property
    def usual_stop_id(self) -> int:
        """What ends a reply in words."""
        return self._usual_ending.stop_id if self._usual_ending else self._stop_before_user

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        try:
            return self._render(messages, tools, ask=True)
        except BadRecordError:
            # The template's own words may blame something else, such as the order of the roles.
            if messages[0]["role"] == "system" and self._rejects_system:
                raise ChatTemplateError("does not accept a system message") from None
            raise

    @cached_property
    def _rejects_system(self) -> bool:
        system = {"role": "system", "content": PROBE}
        return self._shows_question([QUESTION]) and not self._shows_question([system, QUESTION])

    def _shows_question(self, messages: list[Message]) -> bool:
        return QUESTION["content"] in self._render.attempt(messages, ask=True)

    @cached_property
    def _preamble(self) -> ToolPreamble:
        return preamble_for(self._render)

    @cached_property
    def _closing(self) -> str:
        """What follows the words of a conversation's last reply."""
        return self._render([QUESTION, ANSWER]).rpartition(ANSWER["content"])[2]

    @cached_property
    def _usual_ending(self) -> Ending | None:
        return self._stops.written_in(self._closing)

    @cached_property
    def _stop_before_user(self) -> int:
        return self._stops.opening(self._render([QUESTION, ANSWER, QUESTION]).rpartition(ANSWER["content"])[2])

    def _stop_before_result(self, messages: list[Message], tools: Tools) -> int:
        before = self._render(messages, tools)
        after = self._render([*messages, {"role": "tool", "content": PROBE}], tools)
        return self._stops.opening(after[len(before) :] if after.startswith(before) else "")

    def _ending(self, messages: list[Message], tools: Tools, reply: str) -> Ending:
        if usual := self._usual_ending:
            if reply.endswith(usual.text):
                return usual
            # A tool call may have a stop token of its own.
            return self._stops.at_end_of(reply) or Ending(usual.stop_id, "")
        spacing = self._closing[len(self._closing.rstrip()) :]
        if "tool_calls" in messages[-1]:
            return Ending(self._stop_before_result(messages, tools), spacing)
        return Ending(self._stop_before_user, spacing)

    def _refuse_lost_prompt(self, messages: list[Message], tools: Tools, prompt: str) -> None:
        # Only the messages since the last reply: a template may shorten what is older, and does so in use too.
        for index in reversed(range(len(messages))):
            message = messages[index]
            if message["role"] == "assistant":
                break
            if message["content"].strip() in prompt:
                continue
            probed = [*messages[:index], {**text_only(message), "content": PROBE}, *messages[index + 1 :]]
            if PROBE not in self._render(probed, tools, ask=True):
                raise ChatTemplateError(f"leaves out the {message['role']} message")
        if tools and prompt == self._render.attempt(messages, None, ask=True):
            raise ChatTemplateError("leaves out the record's tools")


_NUMBERED = re.compile(rf"{PROBE}(\d+)x")
_SHAPES_KEPT = 1000


class LossCheck:
    """Finds the messages and tool calls that a chat template would leave out.

    Users' text cannot be searched for, since a template may escape it and a short text occurs by chance. So each text
    is replaced by a numbered probe, and the conversation is rendered once more.
    """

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
