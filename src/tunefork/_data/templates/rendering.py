"""Running a chat template, and finding a reply's reasoning in a message."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from tunefork._core.errors import first_line
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.images import in_parts
from tunefork._data.schema.messages import REASONING_KEYS, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = list[dict[str, Any]] | None

# A made-up exchange shows how a template behaves, with no need to search users' text.
PROBE = "TuneforkProbe"
QUESTION: Message = {"role": "user", "content": f"{PROBE}Question"}
ANSWER: Message = {"role": "assistant", "content": f"{PROBE}Answer"}

# Stands in for today, so that the same file gives the same tokens tomorrow.
_FIXED_DATE = datetime(2026, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# A template is a program: besides raising on purpose, it fails as Python does on a value that it did not expect.
_TEMPLATE_FAILURES = (
    TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class ChatTemplateError(BadRecordError):
    """The chat template cannot write a record. `cause` goes on from "the chat template"; None says there is none."""

    def __init__(self, cause: str | None) -> None:
        self._cause, self.is_absent = cause, cause is None
        super().__init__(self.explain())

    def explain(self, subject: str = "record", option: str = "--chat-template FILE") -> str:
        if self._cause is None:
            lack = "messages, system prompts and tools need a chat template, and the model has none"
            return f"{lack}. Give one with {option}."
        return f"the chat template {self._cause}. Change the {subject}, or give another template with {option}."


class Renderer:
    """Gives the text of `apply_chat_template`, without the set-up that it repeats on every call."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", arguments: Mapping[str, Any] | None = None) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # Slow to import.

        self._render = render_jinja_template
        self._tokenizer = tokenizer
        self._arguments: dict[str, Any] = {**tokenizer.special_tokens_map, **(arguments or {})}
        self._sources: dict[bool, str] = {}

    def source(self, has_tools: bool = False) -> str:
        """A model may ship one template for conversations with tools and another for the rest."""
        if has_tools not in self._sources:
            try:
                self._sources[has_tools] = self._tokenizer.get_chat_template(tools=[] if has_tools else None)
            except ValueError as error:
                raise ChatTemplateError(f"cannot be chosen: {first_line(error).rstrip('.')}") from None
        return self._sources[has_tools]

    def prepend(self, preamble: str) -> None:
        self._sources = {has_tools: preamble + self.source(has_tools) for has_tools in (False, True)}

    def __call__(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        as_given = [in_parts(each) if "images" in each or self.reads_only_parts else each for each in messages]
        return self._text(as_given, tools, ask)

    @cached_property
    def reads_only_parts(self) -> bool:
        """As some vision models' templates do."""

        def shows(message: Message) -> bool:
            with suppress(BadRecordError):
                return QUESTION["content"] in self._text([message], None, ask=True)
            return False

        return not shows(QUESTION) and shows(in_parts(QUESTION))

    def _text(self, messages: list[Message], tools: Tools, ask: bool) -> str:
        source = with_fixed_date(self.source(tools is not None))
        try:
            texts, _ = self._render(
                [messages], tools=tools, chat_template=source, add_generation_prompt=ask, **self._arguments
            )
        except _TEMPLATE_FAILURES as error:
            raise ChatTemplateError(f"fails: {first_line(error).rstrip('.')}") from None
        return texts[0]

    def attempt(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        """The rendering, or nothing if the template fails."""
        try:
            return self(messages, tools, ask)
        except BadRecordError:
            return ""


@cache
def with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)


OPEN, CLOSE = "<think>", "</think>"


def has_reasoning_field(message: Message) -> bool:
    return any(message.get(key, "").strip() for key in REASONING_KEYS)


def split_reasoning(message: Message, is_opened: bool) -> tuple[str, Message]:
    """The reasoning, and the message without it. Where the prompt `is_opened`, a block may lack its opening marker."""
    if has_reasoning_field(message):
        reasoning = next(message[key] for key in REASONING_KEYS if message.get(key, "").strip())
        return reasoning, _without_fields(message)
    block, closed, answer = message["content"].lstrip().partition(CLOSE)
    if closed and (is_opened or block.startswith(OPEN)):
        return block.removeprefix(OPEN).strip(), {**_without_fields(message), "content": answer.lstrip()}
    return "", message


def think_block(reasoning: str, is_opened: bool) -> str:
    """What a model writes before its answer, for templates that never write it themselves."""
    opening = "" if is_opened else f"{OPEN}\n"
    return f"{opening}{reasoning.strip()}\n{CLOSE}\n\n"


def _without_fields(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}
