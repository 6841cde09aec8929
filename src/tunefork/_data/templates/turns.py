"""A record as the texts to train: each reply under the prompt that the model would see."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tunefork._data.schema.messages import REASONING_KEYS, Message
from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.markers import Markers
from tunefork._data.templates.rendering import ChatTemplateError, Tools
from tunefork._data.templates.stops import StopTokens
from tunefork._data.templates.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class Turn:
    """`reply` and then the token `stop_id` are trained; `prompt` is not."""

    prompt: str
    reply: str
    stop_id: int
    is_templated: bool
    """A chat template wrote the prompt, so it holds whatever opening tokens the model expects."""


class TurnWriter:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._stops = StopTokens(tokenizer, stop_ids)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._stops)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self._tokenizer)

    @property
    def chat_template(self) -> str | None:
        """The template to save with the model, once a record has needed more than the tokenizer's own."""
        return self._template.extended_source

    def notes(self) -> list[str]:
        """Warnings about how the records so far were written."""
        return self._template.notes()

    def spells_marker(self, record: Document | Conversation) -> bool:
        """Whether the record's text looks like a special token or one of the template's role markers."""
        return self._markers.found_in(record)

    def turns(self, record: Document | Conversation) -> list[Turn]:
        """One turn for each reply that has something to train."""
        if isinstance(record, Document):
            return self._plain("", record.text)
        if self._tokenizer.chat_template:
            return self._templated(record)
        return self._plain(_needed(record.plain_prompt), record.messages[-1]["content"])

    def asking(self, record: Conversation) -> Turn:
        """The prompt for a reply to the whole record, and the token that should end that reply."""
        if not self._tokenizer.chat_template:
            return Turn(_needed(record.plain_prompt), "", self._stops.end_of_text(), is_templated=False)
        self._template.extend_for(record.messages, record.tools)
        prompt = self._template.ask(record.messages, record.tools)
        return Turn(prompt, "", self._template.usual_stop_id, is_templated=True)

    def finished(self, messages: list[Message], tools: Tools, plain_prompt: str | None) -> Turn:
        """A conversation with its last reply, all as the `prompt`, since none of it is learned token by token."""
        if not self._tokenizer.chat_template:
            text = _needed(plain_prompt) + self._without_eos(messages[-1]["content"])
            return Turn(text, "", self._stops.end_of_text(), is_templated=False)
        self._template.extend_for(messages, tools)
        return Turn(self._template.finish(messages, tools), "", self._template.usual_stop_id, is_templated=True)

    def _plain(self, prompt: str, reply: str) -> list[Turn]:
        reply = self._without_eos(reply)
        return [Turn(prompt, reply, self._stops.end_of_text(), is_templated=False)] if reply.strip() else []

    def _without_eos(self, reply: str) -> str:
        eos = self._tokenizer.convert_ids_to_tokens(self._stops.end_of_text())
        return reply.rstrip().removesuffix(eos) if reply.rstrip().endswith(eos) else reply

    def _templated(self, record: Conversation) -> list[Turn]:
        self._template.extend_for(record.messages, record.tools)
        turns = []
        for index in answered(record):
            prompt, reply, stop_id = self._template.split(record.messages[: index + 1], record.tools)
            turns.append(Turn(prompt, reply, stop_id, is_templated=True))
        return turns


def answered(record: Conversation) -> list[int]:
    """The replies that say something."""
    # No model is ever asked for the first message, so a greeting there has no prompt to be trained under.
    return [index for index in record.replies if index > 0 and not _is_empty(record.messages[index])]


def _needed(plain_prompt: str | None) -> str:
    if plain_prompt is None:
        raise ChatTemplateError(None)
    return plain_prompt


def _is_empty(reply: Message) -> bool:
    return "tool_calls" not in reply and not any(reply.get(key, "").strip() for key in ("content", *REASONING_KEYS))
