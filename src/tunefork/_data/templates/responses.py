"""Reading what a model wrote: its reasoning, its answer and its tool calls. It is only ever parsed as data."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tunefork._core.sequences import Response
from tunefork._data.json_values import parse_embedded_json
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import REASONING_KEYS, plain_calls
from tunefork._data.templates.rendering import CLOSE, OPEN, Tools

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Call = dict[str, Any]

_REASONING = {
    OPEN: CLOSE,
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
# What stands around the answer itself, for gpt-oss and Cohere.
_ANSWER_MARKS = re.compile(
    r"<\|start\|>assistant|<\|channel\|>final(?:\s*<\|constrain\|>\w+)?<\|message\|>|<\|(?:START|END)_RESPONSE\|>"
)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^\s>]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_KEY_AND_VALUE = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_NAMED_CALL = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", re.DOTALL)
_ADDRESSED_CALL = re.compile(r"(?:<\|channel\|>\w+)?\s*to=functions\.([\w.-]+).{0,80}?<\|message\|>(.*)", re.DOTALL)


def names_reasoning(text: str) -> bool:
    """Whether the text, which may be a regular expression, spells a marker of reasoning."""
    return any(marker in text.replace("\\", "") for pair in _REASONING.items() for marker in pair)


class ResponseParser:
    """By the tokenizer's own response template where it has one, and otherwise by the formats in common use."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def decode(self, ids: list[int]) -> str:
        """Special tokens stay: they may be the model's own tags, or those of a call."""
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def __call__(self, text: str, prompt: str, prefill: str = "", tools: Tools = None) -> Response:
        """`prompt` is all that the model was given, and ends with the `prefill`."""
        usual = parse_response(text, _opened_by(prompt, prefill), tools)
        if not getattr(self._tokenizer, "response_template", None):
            return usual
        try:
            message = self._tokenizer.parse_response(text, prefix=prompt, tools=tools)
            calls = plain_calls(message.get("tool_calls") or [])
        except (ValueError, TypeError, LookupError, RecursionError, BadRecordError):
            return Response(text, usual.reasoning, usual.final, usual.answer, [], is_malformed=True)
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        answer = str(message.get("content") or "").removeprefix(prefill)
        if usual.reasoning and not reasoning:  # The template has no field for it.
            reasoning, answer = usual.reasoning, parse_response(answer, _opened_by(prompt, prefill)).final
        return Response(text, str(reasoning).strip(), usual.final if calls else answer, answer, calls)


def parse_response(text: str, opened_by: str = "", tools: Tools = None) -> Response:
    """`opened_by` is the marker of a reasoning block that the prompt left open."""
    reasoning, final = _split_reasoning(opened_by + text)
    final = _ANSWER_MARKS.sub("", final)
    try:
        answer, calls = _split_calls(final, tools)
    except BadRecordError:
        return Response(text, reasoning, final, final, [], is_malformed=True)
    return Response(text, reasoning, final, answer, calls)


def _opened_by(prompt: str, prefill: str) -> str:
    """Only at the prompt's very end, since a user's words may mention the markers."""
    for opening, closing in _REASONING.items():
        before = prompt.removesuffix(prefill).rstrip().endswith(opening)
        if closing not in prefill and (before or prefill.lstrip().startswith(opening)):
            return opening
    return ""


def _split_reasoning(text: str) -> tuple[str, str]:
    """A block that is never closed runs to the end, and so leaves no answer."""
    for opening, closing in _REASONING.items():
        # Other models end any message with <|end|>.
        if opening not in text and (closing not in text or closing == "<|end|>"):
            continue
        if closing in text.partition(opening)[0]:
            text = opening + text
        parts = re.split(f"{re.escape(opening)}(.*?)(?:{re.escape(closing)}|\\Z)", text, flags=re.DOTALL)
        return "\n".join(part.strip() for part in parts[1::2]).strip(), "".join(parts[::2]).lstrip()
    return "", text


def _split_calls(text: str, tools: Tools) -> tuple[str, list[Call]]:
    if tagged := _TAGGED_CALL.findall(text):
        if not tagged[-1][1]:
            raise BadRecordError("the call is not closed.")
        calls = [call for body, _ in tagged for call in _tagged_calls(body.strip(), tools)]
        return _TAGGED_CALL.sub("", text).strip(), calls
    if "[TOOL_CALLS]" in text:
        answer, *bodies = text.split("[TOOL_CALLS]")
        return answer.strip(), [call for body in bodies for call in _listed_calls(body.strip())]
    if "<|message|>" in text and (match := _ADDRESSED_CALL.search(text)):
        return text[: match.start()].strip(), plain_calls([{"name": match[1], "arguments": match[2]}])
    # Llama writes a call as bare JSON, which an answer may be too.
    bare = text.strip().removeprefix("<|python_tag|>")
    if bare[:1] in ("{", "[") and '"name"' in bare and ('"parameters"' in bare or '"arguments"' in bare):
        return "" if tools else text, _json_calls(bare)
    return text, []


def _tagged_calls(body: str, tools: Tools) -> list[Call]:
    if body[:1] in ("{", "["):
        return _json_calls(body)
    if function := _FUNCTION.fullmatch(body):
        name, rest, argument = function[1], function[2], _PARAMETER
    else:
        name, bracket, rest = body.partition("<")
        name, rest, argument = name.strip(), bracket + rest, _KEY_AND_VALUE
    pairs = argument.findall(rest)
    if not re.fullmatch(r"[\w.-]+", name) or argument.sub("", rest).strip() or len(dict(pairs)) < len(pairs):
        raise BadRecordError("the call is in no known form.")
    return [{"name": name, "arguments": dict(_typed(name, pairs, tools))}]


def _listed_calls(body: str) -> list[Call]:
    named = _NAMED_CALL.fullmatch(body)
    return plain_calls([{"name": named[1], "arguments": named[2]}]) if named else _json_calls(body)


def _json_calls(text: str) -> list[Call]:
    value = parse_embedded_json(text, "the call")
    calls = value if isinstance(value, list) else [value]
    renamed = {"parameters": "arguments"}
    return plain_calls(
        [{renamed.get(key, key): each[key] for key in each} if isinstance(each, dict) else each for each in calls]
    )


def _typed(name: str, pairs: list[tuple[str, str]], tools: Tools) -> Iterator[tuple[str, Any]]:
    """These formats write a string without quotes, so only the tool's schema tells "7" from 7."""
    functions = (tool.get("function", tool) for tool in tools or ())
    schema = next((each.get("parameters") or {} for each in functions if each.get("name") == name), {})
    for key, text in pairs:
        kind = (schema.get("properties") or {}).get(key, {}).get("type", "")
        spelled = {"True": "true", "False": "false", "None": "null"}.get(text, text)
        try:
            yield key, text if "string" in kind else json.loads(spelled)
        except (ValueError, RecursionError):
            yield key, text
