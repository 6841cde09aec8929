"""What every reward is asked, and what it may answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from tunefork._core.errors import PreparationError
from tunefork._core.sequences import Question, Response, Transcript


class Sample(NamedTuple):
    question: Question
    response: Response
    ids: Sequence[int]
    transcript: Transcript | None = None

    @property
    def text(self) -> str:
        return self.response.text


class Reward(ABC):
    parts: Sequence[str] = ()
    """The kinds of question whose scores are also reported separately. `part_of` gives a question's."""
    scores_earlier_turns = False
    """Otherwise it never sees a question that `is_earlier_turn`."""

    def __init__(self, name: str, label: str, option: str = "--reward") -> None:
        self.name = name
        # The flag that named it, for messages.
        self.option = option
        # Short, for the metrics.
        self.label = label

    def check(self, questions: Sequence[Question]) -> None:  # noqa: B027 (most take any data)
        """Refuse data that this reward cannot use."""

    def part_of(self, question: Question) -> str | None:
        return None

    def details(self, question: Question, score: float | None) -> dict[str, float | None]:
        """What is reported beside a score, as `LABEL/NAME`. None of it enters the weighted reward."""
        own_part = self.part_of(question) if self.sees(question) else None
        return {part: score if part == own_part else None for part in self.parts}

    @property
    def needs_all_ranks(self) -> bool:
        """Whether every rank must call `scores`, to get through its collectives. Otherwise each host scores a share."""
        return False

    def sees(self, question: Question) -> bool:
        return self.scores_earlier_turns or not question.is_earlier_turn

    def reads_column(self, name: str) -> bool:
        """Beside the prompt and the answer."""
        return False

    @abstractmethod
    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        """A number for each, or None for no opinion. Raises `PreparationError` where it cannot say."""


def checked_scores(result: Any, samples: Sequence[Sample], who: str) -> list[float | None]:
    """Plain numbers from whatever `who` returned, which may be or hold numpy's or torch's."""
    values = _plain(result)
    if not isinstance(values, list | tuple) or len(values) != len(samples):
        found = f"a list of {len(values)}" if isinstance(values, list | tuple) else f"{result!r:.80}"
        raise PreparationError(
            f"{who} returned {found} for {len(samples)} completions, the first of them for "
            f"{samples[0].question.place}. It must return a list with one number or None for each."
        )
    values = [_plain(value) for value in values]
    for value, sample in zip(values, samples, strict=True):
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise PreparationError(
                f"{who} returned {value!r:.80} for {sample.question.place}, on the completion {sample.text!r:.200}. "
                "It must return a finite number, or None for no opinion."
            )
    return [None if value is None else float(value) for value in values]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
