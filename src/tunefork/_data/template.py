"""A stock chat template, asked where a reply begins and ends.

Boundaries come from comparing renderings, and from rendering a made-up exchange. Users' text is never searched for
role markers.
"""

import re
from datetime import datetime
from functools import cache, cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from tunefork._data.messages import REASONING_KEYS, Message
from tunefork._data.problems import BadRecordError
from tunefork._data.stops import Ending, StopTokens
from tunefork._errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = list[dict[str, Any]] | None

# Stands in for today, so that the same file gives the same tokens tomorrow.
_FIXED_DATE = datetime(2026, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_PROBE = "TuneforkProbe"
_QUESTION: Message = {"role": "user", "content": f"{_PROBE}Question"}
_ANSWER: Message = {"role": "assistant", "content": f"{_PROBE}Answer"}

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
_WAY_OUT = "Change the record, or give another template with --chat-template FILE."


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", stops: StopTokens) -> None:
        self._tokenizer = tokenizer
        self._stops = stops

    def split(self, messages: list[Message], tools: Tools) -> tuple[str, str, int]:
        """The prompt that asks for the last message, that message's text up to its stop token, and the token."""
        prompt = self._render(messages[:-1], tools, ask=True)
        whole = self._render(messages, tools)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else self._reply_apart(messages[-1], prompt, whole)
        self._refuse_lost_reply(messages[-1], reply)
        self._refuse_lost_prompt(messages[:-1], tools, prompt)
        ending = self._ending(messages, tools, reply)
        return prompt, reply.removesuffix(ending.text), ending.stop_id

    def _render(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        try:
            source = _with_fixed_date(self._tokenizer.get_chat_template(tools=tools))
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, add_generation_prompt=ask, tokenize=False
            )
        except _TEMPLATE_FAILURES as error:
            raise BadRecordError(f"the chat template fails: {first_line(error).rstrip('.')}. {_WAY_OUT}") from None

    @cached_property
    def _opening(self) -> str:
        """What stands between a user's words and the place where the model begins."""
        return self._render([_QUESTION], ask=True).rpartition(_QUESTION["content"])[2]

    @cached_property
    def _closing(self) -> str:
        """What follows the words of a conversation's last reply."""
        return self._render([_QUESTION, _ANSWER]).rpartition(_ANSWER["content"])[2]

    @cached_property
    def _usual_ending(self) -> Ending | None:
        return self._stops.written_in(self._closing)

    @cached_property
    def _stop_before_user(self) -> int:
        return self._stop_before([_QUESTION, _ANSWER], None, _QUESTION)

    def _stop_before(self, messages: list[Message], tools: Tools, following: Message) -> int:
        before, after = self._render(messages, tools), self._render([*messages, following], tools)
        return self._stops.opening(after[len(before) :] if after.startswith(before) else "")

    def _ending(self, messages: list[Message], tools: Tools, reply: str) -> Ending:
        if usual := self._usual_ending:
            if reply.endswith(usual.text):
                return usual
            # A tool call may have a stop token of its own.
            return self._stops.at_end_of(reply) or Ending(usual.stop_id, "")
        spacing = self._closing[len(self._closing.rstrip()) :]
        if "tool_calls" in messages[-1]:
            return Ending(self._stop_before(messages, tools, {"role": "tool", "content": _PROBE}), spacing)
        return Ending(self._stop_before_user, spacing)

    def _reply_apart(self, message: Message, prompt: str, whole: str) -> str:
        """The reply's text, where the template writes the earlier turns in another way once it is there."""
        bare_prompt, bare_whole = self._render([_QUESTION], ask=True), self._render([_QUESTION, message])
        reply = bare_whole[len(bare_prompt) :]
        is_same_seam = prompt.endswith(self._opening) and whole.endswith(self._opening + reply)
        if bare_whole.startswith(bare_prompt) and is_same_seam:
            return reply
        shared = len(commonprefix([prompt, whole]))  # noqa: RUF071 (these are not paths)
        start = max(shared - 20, 0)
        raise BadRecordError(
            f"the chat template asks for a reply with {prompt[start : shared + 40]!r}, but writes the finished one as "
            f"{whole[start : shared + 40]!r}, so the reply does not continue its prompt. {_WAY_OUT}"
        )

    def _refuse_lost_reply(self, message: Message, reply: str) -> None:
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            if reply.count(name) <= message["content"].count(name):
                raise BadRecordError(f"the chat template leaves out the reply's tool call {name!r}. {_WAY_OUT}")
        for key in ("content", *REASONING_KEYS):
            text = message.get(key, "").strip()
            # The prompt may already have opened the reply's reasoning block.
            if text not in reply and not _is_written_in(text, self._opening + reply):
                raise BadRecordError(f"the chat template leaves out some or all of the reply's {key!r}. {_WAY_OUT}")

    def _refuse_lost_prompt(self, messages: list[Message], tools: Tools, prompt: str) -> None:
        # Only the messages since the last reply: a template may shorten what is older, and does so in use too.
        for index in reversed(range(len(messages))):
            message = messages[index]
            if message["role"] == "assistant":
                break
            if message["content"].strip() in prompt:
                continue
            probed = [*messages[:index], {**message, "content": _PROBE}, *messages[index + 1 :]]
            if _PROBE not in self._render(probed, tools, ask=True):
                raise BadRecordError(f"the chat template leaves out the {message['role']} message. {_WAY_OUT}")
        if tools and prompt == self._render(messages, None, ask=True):
            raise BadRecordError(f"the chat template leaves out the record's tools. {_WAY_OUT}")


@cache
def _with_fixed_date(source: str) -> str:
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), source)


def _is_written_in(text: str, rendered: str) -> bool:
    """Whether all of `text` is there in order, allowing for changed spacing and for added escapes and markers."""
    remaining = iter(rendered)
    return all(character in remaining for character in "".join(text.split()))
