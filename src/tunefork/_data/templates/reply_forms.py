"""The markers of a reply's reasoning, words and tool calls, found by having the chat template write made-up replies."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from tunefork._data.schema.messages import Message
from tunefork._data.templates.calls import (
    ANY_ID,
    ANY_NAME,
    AnyJson,
    CallBody,
    CallForm,
    JsonObject,
    NameAndJson,
    NameAndPairs,
    loosely,
)
from tunefork._data.templates.rendering import ANSWER, CLOSE, OPEN, PROBE, Tools

# The prompt and the reply that a template writes for a message. Both are empty where it cannot write that message.
Write = Callable[[Message, Tools], tuple[str, str]]

_WORDS = ANSWER["content"]
_THOUGHT, _KEY, _OTHER_KEY, _STRING = (PROBE + part for part in ("Thought", "Key1", "Key2", "String"))
_NUMBER = 7531
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in (_KEY, _OTHER_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = [{"type": "function", "function": {"name": ANY_NAME, "description": "A tool.", "parameters": _PARAMETERS}}]
_LAST_TAG = re.compile(r"(?:<[^\s<>]+>|\[[A-Z_]+\])\w*\s*\Z")


@dataclass(frozen=True)
class ReplyForm:
    """A reply is an optional block of reasoning, and then words, calls or both."""

    reasoning: tuple[tuple[str, str], ...]
    """The markers that may open and close the block."""
    before_words: tuple[str, ...] = ()
    after_words: str = ""
    calls: tuple[CallForm, ...] = ()

    def split_reasoning(self, text: str, open_marker: str = "") -> tuple[str, str]:
        """The reasoning and the rest. `open_marker` is that of a block which the prompt left open."""
        thoughts: list[str] = []
        # Where the words have a marker of their own, a second block cannot be their beginning.
        may_repeat = any(map(str.strip, self.before_words))
        while (may_repeat or not thoughts) and (block := self._first_block(text, "" if thoughts else open_marker)):
            thoughts.append(block[0].strip())
            text = block[1].lstrip()
        return "\n".join(thoughts), text

    def _first_block(self, text: str, open_marker: str) -> tuple[str, str] | None:
        """Its inside, and what follows it. A block that is never closed runs to the end, and so leaves no answer."""
        for opening, closing in self.reasoning:
            if open_marker not in ("", opening):
                continue
            if opened := re.match("" if open_marker else rf"\s*+{loosely(opening)}", text):
                inside = text[opened.end() :]
                # The template's own white space tells the closing marker from a mention of it.
                closed = re.search(re.escape(closing), inside) or re.search(loosely(closing), inside)
                return (inside[: closed.start()], inside[closed.end() :]) if closed else (inside, "")
        return None

    def unwrapped(self, text: str) -> tuple[str, bool]:
        """Without the markers around its words, and whether a marker said that words begin it."""
        text = self.without_ending(text)
        for marker in self.before_words:
            if marker.strip() and (begun := re.match(rf"\s*+{loosely(marker)}", text)):
                return text[begun.end() :], True
        return text.removeprefix(self.before_words[0] if self.before_words else ""), False

    def without_ending(self, text: str) -> str:
        ending = self.after_words.strip()
        is_ended = ending and text.rstrip().endswith(ending)
        return text.rstrip().removesuffix(ending) if is_ended else text.removesuffix(self.after_words)


# What gpt-oss writes, which is more varied than its template: a call's recipient may stand before or after its
# channel, and words may announce the call.
_HARMONY_OPENING = r"(?:<\|channel\|>\w+\s+)?to=functions\."
_HARMONY_CALLS = CallForm(
    re.compile(_HARMONY_OPENING),
    re.compile(rf"<\|end\|>\s*<\|start\|>assistant\s*{_HARMONY_OPENING}"),
    re.compile(rf"<\|(?:end|call)\|>\s*<\|start\|>assistant\s*{_HARMONY_OPENING}"),
    "",
    NameAndJson(re.compile(r"(?:<\|channel\|>\w+\s*)?(?:<\|constrain\|>\s*)?(?:\b\w+\s*)?<\|message\|>")),
)
_HARMONY_WORDS = (
    "<|channel|>final<|message|>",
    "<|channel|>final<|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",
)
# Llama may put this before its calls, and joins several with a semicolon. Its template writes neither.
_PYTHON_TAG = "<|python_tag|>"

_COMMON_REASONING = (
    (OPEN, CLOSE),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)


def _tagged(body: CallBody, opening: str = "<tool_call>", closing: str = "</tool_call>") -> CallForm:
    return CallForm(opening, opening, closing + opening, closing, body, is_anywhere=True)


_XML_VALUE, _GLM_VALUE = (">\n", "\n</parameter>"), ("</arg_key><arg_value>", "</arg_value>")
COMMON_FORM = ReplyForm(
    _COMMON_REASONING,
    ("", *_HARMONY_WORDS, "<|START_RESPONSE|>"),
    "<|END_RESPONSE|>",
    (
        _tagged(AnyJson()),
        _tagged(
            NameAndPairs("><parameter=", "<parameter=", _XML_VALUE, _XML_VALUE, ">"),
            "<tool_call><function=",
            "</function></tool_call>",
        ),
        _tagged(NameAndPairs("<arg_key>", "<arg_key>", _GLM_VALUE, _GLM_VALUE)),
        _tagged(AnyJson(), "[TOOL_CALLS]", ""),
        _tagged(NameAndJson(re.compile(r"(?:\[CALL_ID\]\w+)?\[ARGS\]")), "[TOOL_CALLS]", ""),
        _HARMONY_CALLS,
        CallForm(_PYTHON_TAG, None, ";", "", AnyJson()),
        CallForm("", None, ";", "", AnyJson(needs_arguments=True)),
    ),
)
"""For text that comes with no template, such as a record's answer."""


def learn_form(write: Write, source: str) -> ReplyForm:
    """`source` is the template's own text. The form has no `calls` if the template's cannot be read back."""
    before, found, after = write(ANSWER, None)[1].partition(_WORDS)
    if not found:
        return COMMON_FORM
    # A template that cannot write reasoning, or has it switched off, may still know the markers. And any model can be
    # trained on think blocks.
    known = [pair for pair in _COMMON_REASONING if pair[0] == OPEN or all(marker in source for marker in pair)]
    form = ReplyForm((*_reasoning_markers(write, before), *known), after_words=after)

    def body_of(message: Message, tools: Tools) -> str:
        prompt, reply = write(message, tools)
        return form.without_ending(form.split_reasoning(reply, opened_by(form, prompt))[1])

    def with_calls(*arguments: dict[str, Any], words: str = "") -> str:
        functions = [{"name": ANY_NAME, "arguments": each} for each in arguments]
        calls = [{"type": "function", "id": ANY_ID, "function": function} for function in functions]
        return body_of({"role": "assistant", "content": words, "tool_calls": calls}, _TOOLS)

    before_words = [body_of(ANSWER, None).partition(_WORDS)[0]]
    with_words = with_calls({_KEY: _STRING}, words=_WORDS)
    if 0 < with_words.find(_WORDS) < with_words.find(ANY_NAME):
        before_words.append(with_words.partition(_WORDS)[0])
    form, calls = replace(form, before_words=tuple(before_words)), _call_form(with_calls, with_words)
    if calls and "to=functions." in str(calls.opening):
        return replace(form, before_words=_HARMONY_WORDS, calls=(_HARMONY_CALLS,))
    if calls and not calls.opening and isinstance(calls.body, JsonObject):
        return replace(form, calls=(calls, replace(calls, opening=_PYTHON_TAG)))
    return replace(form, calls=(calls,) if calls else ())


def opened_by(form: ReplyForm, prompt: str, prefill: str = "") -> str:
    """The marker of a reasoning block that the prompt leaves open at its very end. A user's words may mention any."""
    for opening, closing in form.reasoning:
        is_before = prompt.removesuffix(prefill).rstrip().endswith(opening.strip())
        if closing.strip() not in prefill and (is_before or prefill.lstrip().startswith(opening.strip())):
            return opening
    return ""


def _reasoning_markers(write: Write, before_plain_words: str) -> Iterator[tuple[str, str]]:
    prompt, reply = write({**ANSWER, "reasoning_content": _THOUGHT}, None)
    opening, _, rest = reply.partition(_THOUGHT)
    between, found, _ = rest.partition(_WORDS)
    if not opening.strip() and (last_tag := _LAST_TAG.search(prompt[-100:])):
        opening = last_tag[0]
    # What stands before plain words is either an empty block, or a marker that belongs to the words.
    closing = between.removesuffix(before_plain_words)
    if found and opening.strip() and between.strip():
        yield opening, closing if closing.strip() else between


def _call_form(with_calls: Callable[..., str], with_words: str) -> CallForm | None:
    arguments: dict[str, Any] = {_KEY: _STRING}
    one, two = with_calls(arguments), with_calls(arguments, arguments)
    if not (located := _json_body(one) or _pairs_body(with_calls, one)):
        return None
    body, start, end = located
    opening, closing, from_body = one[:start], one[end:], len(one) - start
    between = two[end : len(two) - from_body] if two.count(_STRING) == 2 else ";"
    words_follow = with_words.find(_WORDS) > with_words.find(_STRING)
    after_words = with_words[: len(with_words) - from_body].partition(_WORDS)[2] if _WORDS in with_words else None
    # A template may write empty words before a call, which the model leaves out.
    before_name, name, after_name = opening.partition(ANY_NAME)
    first = re.compile(rf"(?:{loosely(before_name)}\s*+)?{loosely(name + after_name)}") if name else opening
    form = CallForm(first, opening if words_follow else after_words, between, closing, body, words_follow)
    for probe in (arguments, {_KEY: _STRING, _OTHER_KEY: [_NUMBER, _STRING]}, {}):
        found = form.find(with_calls(probe), None)
        if not found or found.calls != [{"name": ANY_NAME, "arguments": probe}]:
            return None
    return form


def _json_objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Outermost first, each with its start and its end."""
    for brace in re.finditer(r"\{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield value, brace.start(), end


def _json_body(one: str) -> tuple[CallBody, int, int] | None:
    """With where the body starts and ends in `one`, a reply of one call."""
    for value, start, end in _json_objects(one):
        if value == {_KEY: _STRING} and (named := one.rfind(ANY_NAME, 0, start)) >= 0:
            return NameAndJson(one[named + len(ANY_NAME) : start]), named, end
        name_keys = [key for key in value if value[key] == ANY_NAME]
        arguments_keys = [key for key in value if value[key] == {_KEY: _STRING}]
        if name_keys and arguments_keys:
            is_unmarked = not re.search(r"\w", one[:start])
            return JsonObject(name_keys[0], arguments_keys[0], frozenset(value), is_unmarked), start, end
    return None


def _pairs_body(with_calls: Callable[..., str], one: str) -> tuple[CallBody, int, int] | None:
    def span(text: str, first: object, second: object = None) -> str:
        """From `first` to `second`, or to the end."""
        rest = text.partition(str(first))[2]
        return rest if second is None else rest.partition(str(second))[0]

    if not 0 <= (start := one.rfind(ANY_NAME, 0, one.find(_KEY))) < one.find(_KEY) < one.find(_STRING):
        return None
    number, numbers = with_calls({_KEY: _NUMBER}), with_calls({_KEY: _NUMBER, _OTHER_KEY: _NUMBER})
    after_empty = span(with_calls({})[start:], ANY_NAME)
    closing = commonprefix([span(number, _NUMBER)[::-1], after_empty[::-1]])[::-1]  # noqa: RUF071 (these are not paths)
    around_value = span(number, _KEY, _NUMBER), span(number, _NUMBER).removesuffix(closing)
    around_string = span(one, _KEY, _STRING), span(one, _STRING).removesuffix(closing)
    has_escapes = "\\\\" in with_calls({_KEY: "\\"})
    body = NameAndPairs(
        span(one[start:], ANY_NAME, _KEY),
        span(numbers, _NUMBER, _OTHER_KEY).removeprefix(around_value[1]),
        None if has_escapes else around_string,
        around_value,
        after_empty.removesuffix(closing),
    )
    return body, start, len(one) - len(closing)
