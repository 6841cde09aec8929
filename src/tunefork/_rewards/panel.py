"""A run's rewards together: opening them by name, and weighing their opinions."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol, TypeVar

from tunefork._errors import PreparationError, RefusedError, did_you_mean
from tunefork._methods.reinforcement import BUILT_IN_REWARDS, FUNCTION_IN_FILE
from tunefork._rewards.base import Attempt, Reward, checked_opinions
from tunefork._rewards.built_in import open_built_in
from tunefork._rewards.functions import Function
from tunefork._rewards.importing import function_in, given_function, import_file
from tunefork._sequences import Judgement, Question

# A reward model's score of each text as the reply to its question. Every rank must call it.
Scorer = Callable[[Sequence[Question], Sequence[str]], list[float]]
T = TypeVar("T")


class Peers(Protocol):
    """As much of `Ranks` as is needed here, without torch."""

    @property
    def is_first(self) -> bool: ...

    def share(self, value: T) -> T: ...


class Model(Reward):
    score: Scorer

    def opinions(self, attempts: Sequence[Attempt]) -> list[float | None]:
        scores = self.score([attempt.question for attempt in attempts], [attempt.text for attempt in attempts])
        return checked_opinions(scores, attempts, f"The reward model {self.name}")


class Rewards:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float]) -> None:
        self._rewards: dict[str, Reward] = {}
        for number, reward in enumerate(rewards, 1):
            is_shared = sum(other.label == reward.label for other in rewards) > 1
            self._rewards[f"{reward.label}.{number}" if is_shared else reward.label] = reward
        self._weights = dict(zip(self._rewards, weights, strict=True))

    @property
    def models(self) -> list[str]:
        """The names that `load_models` will ask for."""
        return [reward.name for reward in self._rewards.values() if isinstance(reward, Model)]

    def load_models(self, load: Callable[[str], Scorer]) -> None:
        for reward in self._rewards.values():
            if isinstance(reward, Model):
                reward.score = load(reward.name)

    def check(self, questions: Iterable[Question]) -> None:
        """Refuse data that a reward cannot use. Call it for the training data and for the held-out data."""
        questions = list(questions)
        for reward in self._rewards.values():
            reward.check(questions)

    def judge(
        self, questions: Sequence[Question], texts: Sequence[str], ids: Sequence[Any], ranks: Peers
    ) -> list[Judgement]:
        """One entry for each completion of the step. All ranks call this, and all return or raise the same."""
        attempts = [Attempt(*each) for each in zip(questions, texts, ids, strict=True)]
        columns = {label: _shared_opinions(reward, attempts, ranks) for label, reward in self._rewards.items()}
        return [
            self._weigh(text, {label: column[number] for label, column in columns.items()})
            for number, text in enumerate(texts)
        ]

    def _weigh(self, text: str, opinions: dict[str, float | None]) -> Judgement:
        terms = [self._weights[label] * value for label, value in opinions.items() if value is not None]
        return Judgement(text, sum(terms) if terms else None, opinions)


def open_rewards(names: Sequence[str], weights: Sequence[float] | None = None) -> Rewards:
    """Imports users' files, each once. A reward model is only noted, until `load_models`."""
    module_of = cache(import_file)
    return Rewards([_open(name, module_of) for name in names], weights or [1.0] * len(names))


def _open(name: str, module_of: Callable[[str], ModuleType]) -> Reward:
    if name.partition(":")[0] in BUILT_IN_REWARDS:
        return open_built_in(name)
    if (function := given_function(name)) is not None:
        return Function(name, function)
    if match := FUNCTION_IN_FILE.fullmatch(name):
        return Function(name, function_in(module_of(match["file"]), match["function"]))
    if name.endswith((".py", ".py:")):
        raise RefusedError(f"--reward {name} names no function. Write {name.removesuffix(':')}:FUNCTION.")
    path = Path(name)
    is_hub_name = name.count("/") == 1 and name[0].isalnum() and ":" not in name and not path.exists()
    if path.is_dir() or is_hub_name:
        return Model(name, path.name)
    suggestion = "" if "/" in name or ":" in name else did_you_mean(name, BUILT_IN_REWARDS)
    raise RefusedError(
        f"Unknown reward {name!r}: it is not number, exact, pattern:REGEX, FILE.py:FUNCTION, "
        f"or a reward model's folder or hub name.{suggestion}"
    )


def _shared_opinions(reward: Reward, attempts: Sequence[Attempt], ranks: Peers) -> list[float | None]:
    """A function sees the whole step once, so its answer does not depend on the number of ranks."""
    opinions: list[float | None] = []
    failure = None
    if ranks.is_first or isinstance(reward, Model):
        try:
            opinions = reward.opinions(attempts)
        except PreparationError as error:
            failure = str(error)
    opinions, failure = ranks.share((opinions, failure))
    if failure:
        raise PreparationError(failure)
    return opinions
