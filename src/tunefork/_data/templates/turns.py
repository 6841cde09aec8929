"""A record as the texts to train: each reply under the prompt that the model would see."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tunefork._core.sequences import Image
from tunefork._data.images.families import FAMILY_NAMES
from tunefork._data.images.processor import ImageProcessor
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.images import sources_of
from tunefork._data.schema.messages import REASONING_KEYS, Message
from tunefork._data.schema.records import Conversation, Document
from tunefork._data.templates.markers import BREAK, Quoter, StopTokens, turn_markers
from tunefork._data.templates.rendering import ChatTemplateError, Tools
from tunefork._data.templates.template import ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TEMPLATES_KEPT = 64


@dataclass(frozen=True, slots=True)
class Turn:
    """`reply` and then the token `stop_id` are trained; `prompt` is not."""

    prompt: str
    reply: str
    stop_id: int
    is_templated: bool
    """A chat template wrote the prompt, so it holds whatever opening tokens the model expects."""
    images: tuple[Image, ...] = ()
    """Those in the prompt, which has all their tokens."""
    quoting: tuple[str, str] | None = None
    """Where a message quotes a turn marker: the prompt and the reply, with `BREAK` inside each such marker."""

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply)

    @property
    def to_encode(self) -> tuple[str, str]:
        return self.quoting or (self.prompt, self.reply)


class TurnWriter:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int], processor: ImageProcessor | None = None
    ) -> None:
        self._tokenizer, self._stop_ids, self._processor = tokenizer, stop_ids, processor
        self._stops = StopTokens(tokenizer, stop_ids)
        # One for each set of arguments, since how a template behaves depends on them.
        self._templates: dict[str, ChatTemplate] = {}
        self._earlier_notes: list[str] = []
        self.chat_template: str | None = None
        """The template to save with the model, once a record has needed more than the tokenizer's own."""

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def _template(self, messages: list[Message], tools: Tools, arguments: Mapping[str, Any] | None) -> ChatTemplate:
        if (key := repr(arguments)) not in self._templates:
            if len(self._templates) >= _TEMPLATES_KEPT:
                self._earlier_notes, self._templates = self.notes(), {}
            self._templates[key] = ChatTemplate(self._tokenizer, self._stops, arguments)
        template = self._templates[key]
        template.extend_for(messages, tools)
        self.chat_template = self.chat_template or template.extended_source
        return template

    @cached_property
    def _quoter(self) -> Quoter:
        return Quoter(turn_markers(self._tokenizer, self._stop_ids))

    def notes(self) -> list[str]:
        """Warnings about how the records so far were written."""
        notes = (note for template in self._templates.values() for note in template.notes())
        return list(dict.fromkeys([*self._earlier_notes, *notes]))

    def refuse_losses(self, record: Document | Conversation) -> None:
        """Refuse a record of which the template leaves something out. What follows the last reply is never used."""
        if isinstance(record, Conversation) and self._tokenizer.chat_template:
            replies = answered(record)
            messages = record.messages[: replies[-1] + 1] if replies else record.messages
            template = self._template(record.messages, record.tools, record.template_args)
            template.refuse_losses(messages, replies, record.tools)
            template.refuse_unread_keys(messages, record.tools, record.unused_keys)

    def spells_marker(self, record: Document | Conversation) -> bool:
        """Whether a message quotes a turn marker, which then stays text."""
        if not self.has_template or not isinstance(record, Conversation):
            return False
        return self._quoter.is_needed_for(replace(record, messages=self._unended(record.messages)))

    def turns(self, record: Document | Conversation) -> list[Turn]:
        """One turn for each reply that has something to train."""
        if isinstance(record, Document):
            return self._plain("", record.text)
        images = self._open_images(record)
        if self._tokenizer.chat_template:
            return self._templated(self._quoted(record), images)
        # Without a template the prompt is the user's own format, and only the reply's stop tokens are quotes.
        reply = self._quoter.text(self._without_eos(record.messages[-1]["content"]))
        return [_unbroken(turn) for turn in self._plain(_needed(record.plain_prompt), reply)]

    def asking(self, record: Conversation) -> Turn:
        """The prompt for a reply to the whole record, and the token that should end that reply."""
        images = self._open_images(record)
        if not self._tokenizer.chat_template:
            prompt = _needed(record.plain_prompt) + record.prefill
            return Turn(prompt, "", self._stops.end_of_text(), is_templated=False)
        record = self._quoted(record)
        template = self._template(record.messages, record.tools, record.template_args)
        prompt = template.begun(record.messages, record.tools, record.prefill)
        return _unbroken(self._with_images(Turn(prompt, "", template.usual_stop_id, is_templated=True), images))

    def finished(
        self,
        messages: list[Message],
        tools: Tools,
        plain_prompt: str | None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Turn:
        """A conversation with its last reply, all as the `prompt`, since none of it is learned token by token."""
        if not self._tokenizer.chat_template:
            text = _needed(plain_prompt) + self._quoter.text(self._without_eos(messages[-1]["content"]))
            return _unbroken(Turn(text, "", self._stops.end_of_text(), is_templated=False))
        messages, tools = self._quoter.messages(self._unended(messages), tools)
        template = self._template(messages, tools, template_args)
        return _unbroken(Turn(template.finish(messages, tools), "", template.usual_stop_id, is_templated=True))

    def _plain(self, prompt: str, reply: str) -> list[Turn]:
        reply = self._without_eos(reply)
        return [Turn(prompt, reply, self._stops.end_of_text(), is_templated=False)] if reply.strip() else []

    def _quoted(self, record: Conversation) -> Conversation:
        return self._quoter.conversation(replace(record, messages=self._unended(record.messages)))

    def _unended(self, messages: list[Message]) -> list[Message]:
        """People append the stop token to their replies. That is no quote, and the template writes its own."""
        return [
            each | {"content": self._without_eos(each["content"])} if each["role"] == "assistant" else each
            for each in messages
        ]

    def _without_eos(self, reply: str) -> str:
        eos = self._tokenizer.convert_ids_to_tokens(self._stops.end_of_text())
        return reply.rstrip().removesuffix(eos) if reply.rstrip().endswith(eos) else reply

    def _templated(self, record: Conversation, images: tuple[Image, ...]) -> list[Turn]:
        template = self._template(record.messages, record.tools, record.template_args)
        turns = []
        for index in answered(record):
            prompt, reply, stop_id = template.split(record.messages[: index + 1], record.tools)
            if record.prefill and index == record.replies[0]:
                begun, whole = template.begun(record.messages[:index], record.tools, record.prefill), prompt + reply
                if not whole.startswith(begun):
                    raise ChatTemplateError("does not write the reply as going on from the prompt's last message")
                prompt, reply = begun, whole[len(begun) :]
            earlier = images and images[: len(sources_of(record.messages[:index]))]
            turns.append(_unbroken(self._with_images(Turn(prompt, reply, stop_id, is_templated=True), earlier)))
        return turns

    def _open_images(self, record: Conversation) -> tuple[Image, ...]:
        sources = sources_of(record.messages)
        if sources and not self._processor:
            raise BadRecordError(
                f"it has an image, and images are read only for {FAMILY_NAMES} models with their tower. "
                "To go on without an image column, add --columns images=none"
            )
        return tuple(map(self._processor.open, sources)) if self._processor else ()

    def _with_images(self, turn: Turn, images: tuple[Image, ...]) -> Turn:
        if not (images and self._processor):
            return turn
        return replace(turn, prompt=self._processor.expand(turn.prompt, images), images=images)


def answered(record: Conversation) -> list[int]:
    """The replies that say something."""
    # No model is ever asked for the first message, so a greeting there has no prompt to be trained under.
    return [index for index in record.replies if index > 0 and not _is_empty(record, index)]


def _unbroken(turn: Turn) -> Turn:
    """Only the encoder sees the breaks."""
    if BREAK not in turn.prompt and BREAK not in turn.reply:
        return turn
    quoting = turn.prompt, turn.reply
    return replace(turn, prompt=turn.prompt.replace(BREAK, ""), reply=turn.reply.replace(BREAK, ""), quoting=quoting)


def _needed(plain_prompt: str | None) -> str:
    if plain_prompt is None:
        raise ChatTemplateError(None)
    return plain_prompt


def _is_empty(record: Conversation, index: int) -> bool:
    reply, given = record.messages[index], record.prefill if index == record.replies[0] else ""
    texts = reply["content"].removeprefix(given), *(reply.get(key, "") for key in REASONING_KEYS)
    return "tool_calls" not in reply and not any(map(str.strip, texts))
