"""Rewards that need no code: 1 for a completion that passes, and 0 for one that does not."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question
from tunefork._generation.rewards.base import Reward, Sample
from tunefork._generation.settings import BUILT_IN_USAGE

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)-]) [-\u2212] [$€£]? )?  # not the dash of 10-5
    (?P<digits> (?: \d{1,3} (?: ,\d{3} )+ (?!\d) | \d+ ) (?: \.\d+ )? | (?<![\w.]) \.\d+ )
    (?: / (?P<divisor> [1-9]\d* ) )?
    """,
    re.VERBOSE,
)


def final_number(text: str) -> Fraction | None:
    """The number that follows the last `####` on its line, or else the last of all."""
    marked = text.rpartition("####")[2].partition("\n")[0] if "####" in text else ""
    matches = list(_NUMBER.finditer(marked))[:1] or list(_NUMBER.finditer(text))
    if not matches:
        return None
    match = matches[-1]
    size = Fraction(Decimal(match["digits"].replace(",", ""))) / Fraction(Decimal(match["divisor"] or 1))
    return -size if match["minus"] else size


class SameAsAnswer(Reward):
    """`read` takes from a text what is compared, or gives None."""

    def __init__(self, name: str, read: Callable[[str], object], needs: str) -> None:
        super().__init__(name, name)
        self._read = read
        self._needs = needs

    def check(self, questions: Sequence[Question]) -> None:
        if lacking := [question.place for question in questions if self._read(question.answer or "") is None]:
            raise RefusedError(
                f"--reward {self.name} needs {self._needs} in each record, and {len(lacking)} of {len(questions)} "
                f"have none; the first is {lacking[0]}. Add it, or name its column with --columns completion=NAME."
            )

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        answers = [self._read(sample.question.answer or "") for sample in samples]
        return [
            None if answer is None else float(self._read(sample.text) == answer)
            for sample, answer in zip(samples, answers, strict=True)
        ]


class Pattern(Reward):
    def __init__(self, name: str, expression: str) -> None:
        super().__init__(name, "pattern")
        try:
            self._pattern = re.compile(expression)
        except re.error as error:
            raise RefusedError(f"--reward {name} is no regular expression: {error}.") from None

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        return [float(bool(self._pattern.search(sample.text))) for sample in samples]


def open_built_in(name: str) -> Reward:
    kind, _, expression = name.partition(":")
    if name == "number":
        return SameAsAnswer(name, final_number, "an answer with a number")
    if name == "exact":
        return SameAsAnswer(name, lambda text: text.strip() or None, "an answer")
    if kind == "pattern" and expression:
        return Pattern(name, expression)
    raise RefusedError(f"--reward {name} is not understood. Write one of {BUILT_IN_USAGE}.")
