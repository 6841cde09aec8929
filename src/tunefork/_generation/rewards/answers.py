"""What the rewards share that compare a completion with the record's own answer."""

import unicodedata
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question, Response
from tunefork._data.templates.responses import comparable_text, parse_response
from tunefork._generation.rewards.base import Reward, Sample


class AgainstAnswer(Reward):
    """Compares a completion with the record's own reply."""

    needs = "an answer"
    way_out = "Add it, or name its column with --columns completion=NAME."

    def expected(self, question: Question) -> Any:
        """None where the record lacks it."""
        return comparable_text(parse_response(question.answer or "").final) or None

    @abstractmethod
    def score(self, response: Response, question: Question) -> float: ...

    def check(self, questions: Sequence[Question]) -> None:
        if lacking := [question.place for question in questions if self.expected(question) is None]:
            raise RefusedError(
                f"{self.option} {self.name} needs {self.needs} in each record, and {len(lacking)} of {len(questions)} "
                f"have none; the first is {lacking[0]}. {self.way_out}"
            )

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        return [self.score(each.response, each.question) for each in samples]


def comparable_json(value: Any) -> Hashable:
    """As JSON values are equal: keys in any order, 1 as 1.0, and true as no number. Text is compared in NFC."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, dict):
        return frozenset((comparable_json(key), comparable_json(item)) for key, item in value.items())
    return tuple(map(comparable_json, value)) if isinstance(value, list) else (isinstance(value, bool), value)
