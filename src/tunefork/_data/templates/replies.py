"""The text that a model must write after its prompt to give a message.

Mostly that is what the finished conversation adds to the prompt. Thinking templates need more: their prompt may open
or close a reasoning block that the finished turn lacks, and some delete reasoning.
"""

import re
from functools import cached_property
from os.path import commonprefix

from tunefork._data.schema.messages import Message
from tunefork._data.templates.rendering import (
    ANSWER,
    CLOSE,
    OPEN,
    PROBE,
    QUESTION,
    ChatTemplateError,
    Renderer,
    Tools,
    has_reasoning_field,
    split_reasoning,
    think_block,
)

_THOUGHT = f"{PROBE}Thought"
_CLOSING_TAG = re.compile(r"(</\w+>|<\w+\|>|\[/\w+\])\s*$")


class ReplyWriter:
    def __init__(self, render: Renderer) -> None:
        self._render = render
        self.has_closed_empty_reasoning = False
        """Some reply had no reasoning for the block that its prompt opened."""

    def write(self, messages: list[Message], tools: Tools, prompt: str) -> str:
        """The last message's text, with whatever the template ends it with."""
        *earlier, message = messages
        is_opened = self._opens_reasoning and prompt.rstrip().endswith(OPEN)
        reasoning, answer = split_reasoning(message, is_opened)
        if reasoning and (has_reasoning_field(message) or self._knows_reasoning):
            reply = self._with_reasoning(earlier, answer, reasoning, tools, prompt, is_opened)
            self._refuse_lost(reasoning, reply, "reasoning")
        else:
            # To a template that knows nothing of reasoning, a think block is text like any other.
            answer = answer if self._knows_reasoning else message
            reply = self._without_reasoning(earlier, answer, tools, prompt, is_opened)
        for call in answer.get("tool_calls", ()):
            name = call["function"]["name"]
            if reply.count(name) <= answer["content"].count(name):
                raise ChatTemplateError(f"leaves out the reply's tool call {name!r}")
        self._refuse_lost(answer["content"], reply, "content")
        return reply

    def _without_reasoning(
        self, earlier: list[Message], answer: Message, tools: Tools, prompt: str, is_opened: bool
    ) -> str:
        self.has_closed_empty_reasoning |= is_opened
        messages = [*earlier, answer]
        if (reply := self._added(messages, tools, prompt)) is not None:
            return reply
        if is_opened:
            # The template's own spacing around a thought, if it writes thoughts.
            reply = self._added([*earlier, {**answer, "reasoning_content": _THOUGHT}], tools, prompt)
            if reply is not None and _THOUGHT in reply:
                return reply.replace(_THOUGHT, "", 1)
            return think_block("", is_opened) + self._answer(messages, tools, prompt, self._only_asked)
        return self._answer(messages, tools, prompt, self._only_asked if self._closes_reasoning else "")

    def _with_reasoning(
        self, earlier: list[Message], answer: Message, reasoning: str, tools: Tools, prompt: str, is_opened: bool
    ) -> str:
        # A probe, since the reasoning's own words may also occur in the answer.
        probed = self._added([*earlier, {**answer, "reasoning_content": _THOUGHT}], tools, prompt)
        if probed is not None and _THOUGHT in probed:
            return self._answer([*earlier, {**answer, "reasoning_content": reasoning}], tools, prompt)
        if self._closes_reasoning:
            raise ChatTemplateError(
                "asks for replies with reasoning switched off, so the reply's reasoning has no place"
            )
        if not is_opened and CLOSE not in self._render.source():
            raise ChatTemplateError("leaves out the reply's reasoning")
        text = self._answer([*earlier, answer], tools, prompt, self._only_asked if is_opened else "")
        if text.lstrip().startswith((OPEN, CLOSE)):
            raise ChatTemplateError("leaves out the reply's reasoning")
        return think_block(reasoning, is_opened) + text

    def _answer(self, messages: list[Message], tools: Tools, prompt: str, only_asked: str = "") -> str:
        if (reply := self._added(messages, tools, prompt, only_asked)) is not None:
            return reply
        whole = self._render(messages, tools)
        shared = len(commonprefix([prompt, whole]))  # noqa: RUF071 (these are not paths)
        start = max(shared - 20, 0)
        raise ChatTemplateError(
            f"asks for a reply with {prompt[start : shared + 40]!r}, but writes the finished one as "
            f"{whole[start : shared + 40]!r}, so the reply does not continue its prompt"
        )

    def _added(self, messages: list[Message], tools: Tools, prompt: str, only_asked: str = "") -> str | None:
        """What the last message adds to `prompt`, leaving aside the prompt's end `only_asked`."""
        stem, whole = prompt.removesuffix(only_asked), self._render(messages, tools)
        if whole.startswith(stem):
            return whole[len(stem) :]
        # The template may write earlier turns in another way once the reply is there, so take the reply by itself.
        bare_stem, bare_whole = self._bare_prompt.removesuffix(only_asked), self._render([QUESTION, messages[-1]])
        reply, seam = bare_whole[len(bare_stem) :], self._opening.removesuffix(only_asked)
        # DeepSeek-V3 writes a later call as if it went on from an earlier one, though it asks for a new reply.
        is_same_seam = stem.endswith(seam) and (whole.endswith(seam + reply) or "tool_calls" in messages[-1])
        return reply if bare_whole.startswith(bare_stem) and is_same_seam else None

    @staticmethod
    def _refuse_lost(text: str, reply: str, part: str) -> None:
        """All of `text` must be there in order, allowing for changed spacing and for added escapes and markers."""
        remaining = iter(reply)
        if text.strip() not in reply and not all(character in remaining for character in "".join(text.split())):
            raise ChatTemplateError(f"leaves out some or all of the reply's {part}")

    @cached_property
    def _bare_prompt(self) -> str:
        return self._render.attempt([QUESTION], ask=True)

    @cached_property
    def _opening(self) -> str:
        """What stands between a user's words and the place where the model begins."""
        return self._bare_prompt.rpartition(QUESTION["content"])[2]

    @cached_property
    def _only_asked(self) -> str:
        """The end of a prompt that is gone once the answer is there."""
        before_answer = self._render.attempt([QUESTION, ANSWER]).partition(ANSWER["content"])[0]
        is_longer = before_answer and self._bare_prompt.startswith(before_answer)
        return self._bare_prompt[len(before_answer) :] if is_longer else ""

    @cached_property
    def _opens_reasoning(self) -> bool:
        return self._opening.rstrip().endswith(OPEN)

    @cached_property
    def _closes_reasoning(self) -> bool:
        return self._opening.rstrip().endswith(CLOSE) or bool(_CLOSING_TAG.search(self._only_asked))

    @cached_property
    def _knows_reasoning(self) -> bool:
        written = self._render.attempt([QUESTION, {**ANSWER, "reasoning_content": _THOUGHT}])
        return _THOUGHT in written or self._opens_reasoning or self._closes_reasoning or CLOSE in self._render.source()
