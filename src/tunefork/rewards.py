"""The built-in rewards as plain functions, to build your own on.

Each takes a list of `completions`, as text or as messages, and a list with the `answer` to each. It gives 0 to 1
for each completion. Other keywords are ignored, so a reward function can pass on all that it was given. Only
`parsed` says that a completion was cut off, so give that as the `completions` to score an unfinished one 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from json import dumps
from typing import Any, Protocol

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, Response
from tunefork._data.problems import BadRecordError
from tunefork._data.schema.messages import plain_calls
from tunefork._data.templates.responses import parse_response
from tunefork._generation.rewards.base import Sample
from tunefork._generation.rewards.built_in import open_built_in

__all__ = ["Response", "chrf", "exact", "f1", "json", "math", "number", "parse", "rouge_l", "tool_call"]

_Text = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def parse(completion: _Text | Response) -> Response:
    """The `reasoning`, `answer` and `tool_calls` of a text, a message, or the last of several messages."""
    if isinstance(completion, Response):
        return completion
    if isinstance(completion, str):
        return parse_response(completion)
    message = completion if isinstance(completion, Mapping) else completion[-1]
    response = parse_response(message.get("content") or "")
    return replace(response, tool_calls=plain_calls(calls)) if (calls := message.get("tool_calls")) else response


class _BuiltIn(Protocol):
    def __call__(
        self, completions: Sequence[_Text | Response], answer: Sequence[Any], **others: Any
    ) -> list[float | None]: ...


def _built_in(name: str, summary: str) -> _BuiltIn:
    def reward(completions: Sequence[_Text | Response], answer: Sequence[Any], **others: Any) -> list[float | None]:
        if isinstance(completions, str) or isinstance(answer, str) or len(completions) != len(answer):
            raise RefusedError(f"{name} takes a list of completions, and a list with one answer for each.")
        if name == "json":
            answer = [dumps(each) if isinstance(each, dict | list) else each for each in answer]
        questions = [_question(each, f"answer {number}") for number, each in enumerate(answer, 1)]
        built_in = open_built_in(name)
        built_in.check(questions)
        return built_in.scores([Sample(*pair, ()) for pair in zip(questions, map(parse, completions), strict=True)])

    reward.__name__ = reward.__qualname__ = name
    reward.__doc__ = summary
    return reward


def _question(answer: Any, place: str) -> Question:
    if not isinstance(answer, Mapping | list | tuple):
        return Question("", [], None if answer is None else str(answer), {}, place)
    items = [answer] if isinstance(answer, Mapping) else list(answer)
    try:
        if items and isinstance(items[-1], Mapping) and "role" in items[-1]:
            reply = parse(items)
            return Question("", [], reply.text, {}, place, tool_calls=reply.tool_calls)
        return Question("", [], None, {}, place, tool_calls=plain_calls(items))
    except BadRecordError as error:
        raise RefusedError(f"{place} must be text, a number, a reply or tool calls, and {error}") from None


number = _built_in("number", "Whether the final number is the answer's. An answer that is no plain number is refused.")
exact = _built_in(
    "exact", "Whether what follows the reasoning is the answer, in NFC and but for white space at its ends."
)
math = _built_in("math", "Whether math-verify finds the same mathematics. An answer that it cannot read is refused.")
tool_call = _built_in("tool_call", "Whether the calls have the answer's names and arguments, in any order.")
f1 = _built_in("f1", "The F1 of the words that it shares with the answer, without case, punctuation and articles.")
rouge_l = _built_in("rouge_l", "The F1 of the longest sequence of words that it shares with the answer.")
chrf = _built_in("chrf", "sacrebleu's chrF against the answer, divided by 100.")
json = _built_in("json", "The share of the answer's fields that are right. An answer is JSON text, a dict or a list.")
