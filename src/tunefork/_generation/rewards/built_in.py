"""Rewards that need no code. Those here give 1 to a completion that passes, and 0 to one that does not.

They read what follows the reasoning, in the completion and in the record's own answer.
"""

import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tunefork._config.rewards import BUILT_IN_USAGE
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, Response
from tunefork._data.problems import BadRecordError, Place
from tunefork._data.schema.records import Conversation
from tunefork._data.templates.responses import ResponseParser, comparable_text, names_reasoning, parse_response
from tunefork._data.templates.turns import TurnWriter
from tunefork._generation.rewards.answers import AgainstAnswer, comparable_json
from tunefork._generation.rewards.base import Reward, Sample
from tunefork._generation.rewards.marks import marked_answer
from tunefork._generation.rewards.math_checker import is_readable, refuse_without_library, same_mathematics
from tunefork._generation.rewards.numbers import final_number
from tunefork._generation.rewards.overlap import F1, Chrf, JsonFields, RougeL


class _RightOrWrong(AgainstAnswer):
    """A completion that was cut off gave no answer, and scores 0."""

    @abstractmethod
    def passes(self, response: Response, question: Question) -> bool: ...

    def score(self, response: Response, question: Question) -> float:
        return float(not response.is_cut_off and self.passes(response, question))


class Exact(_RightOrWrong):
    def passes(self, response: Response, question: Question) -> bool:
        # The whole answer is right too, since a marker of reasoning in it may be a mere mention.
        return comparable_text(response.final) in (self.expected(question), comparable_text(question.answer or ""))


class Number(_RightOrWrong):
    needs = "an answer with one plain number"
    way_out = f"{AgainstAnswer.way_out} For expressions, lists and ranges, use math."

    def expected(self, question: Question) -> Any:
        return final_number(super().expected(question) or "")

    def passes(self, response: Response, question: Question) -> bool:
        return final_number(comparable_text(response.final)) == self.expected(question)


class Math(_RightOrWrong):
    needs = "an answer that math-verify can read"
    way_out = f"{AgainstAnswer.way_out} Write mathematics in $...$ or \\boxed{{}}. For words, use exact."

    def __init__(self, name: str, label: str, option: str) -> None:
        refuse_without_library()
        super().__init__(name, label, option)

    def expected(self, question: Question) -> Any:
        answer = _marked_part(super().expected(question) or "")
        return answer if answer and is_readable(answer) else None

    def passes(self, response: Response, question: Question) -> bool:
        given = _marked_part(comparable_text(response.final))
        return bool(given) and same_mathematics(self.expected(question), given)


def _marked_part(text: str) -> str:
    return text if (marked := marked_answer(text)) is None else marked


class ToolCall(_RightOrWrong):
    """The same calls, in any order. Where the record replies in words, any words without a call are right."""

    needs = "a reply"
    parts = ("calls", "text")
    scores_earlier_turns = True

    def expected(self, question: Question) -> Any:
        return _own_calls(question)

    def part_of(self, question: Question) -> str:
        return "calls" if _own_calls(question) else "text"

    def passes(self, response: Response, question: Question) -> bool:
        if not (expected := self.expected(question)):
            return not (response.tool_calls or response.is_malformed) and bool(response.final.strip())
        if question.tool_calls is None and not (response.tool_calls or response.is_malformed):
            # The record spells its calls as text, which a model that was trained on such records does too.
            response = parse_response(response.final, question.tools)
        return not response.is_malformed and same_calls(response.tool_calls, expected)


def _own_calls(question: Question) -> list[dict[str, Any]] | None:
    if question.tool_calls is not None:
        return question.tool_calls
    written = parse_response(question.answer or "", question.tools)
    return None if written.is_malformed or not written.final.strip() else written.tool_calls


def refuse_unreadable_calls(tokenizer: Any, stop_ids: Collection[int], questions: Sequence[Question]) -> None:
    """Has the chat template write a record's calls, and reads them back. If that fails, no call could ever score."""
    question = next((each for each in questions if _own_calls(each)), None)
    if not question or not tokenizer.chat_template:
        return
    calls = (_own_calls(question) or [])[:1]
    written = [{"type": "function", "id": "call00001", "function": call} for call in calls]
    messages = [*question.messages, {"role": "assistant", "content": "", "tool_calls": written}]
    place = Place(Path(question.place), 0, 0)
    try:
        (turn,) = TurnWriter(tokenizer, stop_ids).turns(
            Conversation(
                place, messages, [len(messages) - 1], question.tools, None, template_args=question.template_args
            )
        )
    except BadRecordError as error:
        raise RefusedError(f"tool_call cannot be used on {question.place}: {error}") from None
    response = ResponseParser(tokenizer, stop_ids)(turn.reply, turn.prompt, "", question.tools, question.template_args)
    if not same_calls(response.tool_calls, calls):
        raise RefusedError(
            f"tool_call cannot read calls as this model writes them: {turn.reply!r:.200}. "
            "Add a response_template to its tokenizer_config.json, or score them with your own function."
        )


def same_calls(one: list[dict[str, Any]], other: list[dict[str, Any]]) -> bool:
    return Counter(map(comparable_json, one)) == Counter(map(comparable_json, other))


class Pattern(Reward):
    def __init__(self, name: str, expression: str, option: str) -> None:
        super().__init__(name, "pattern", option)
        self._reads_reasoning = names_reasoning(expression)
        try:
            self._pattern = re.compile(unicodedata.normalize("NFC", expression))
        except re.error as error:
            raise RefusedError(f"{option} {name} is no regular expression: {error}.") from None

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        texts = (sample.response.text if self._reads_reasoning else sample.response.final for sample in samples)
        return [float(bool(self._pattern.search(unicodedata.normalize("NFC", text)))) for text in texts]


_AGAINST_ANSWER: dict[str, type[AgainstAnswer]] = {
    "number": Number,
    "exact": Exact,
    "math": Math,
    "tool_call": ToolCall,
    "f1": F1,
    "rouge_l": RougeL,
    "chrf": Chrf,
    "json": JsonFields,
}


def open_built_in(name: str, option: str = "--reward") -> Reward:
    kind, _, expression = name.partition(":")
    if name in _AGAINST_ANSWER:
        return _AGAINST_ANSWER[name](name, name, option)
    if kind == "pattern" and expression:
        return Pattern(name, expression, option)
    raise RefusedError(f"{option} {name} is not understood. Write one of {BUILT_IN_USAGE}.")
