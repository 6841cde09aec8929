"""A run's rewards together: opening them by name, and summing their scores with weights."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tunefork._config.functions import is_given
from tunefork._config.rewards import BUILT_IN_REWARDS, BUILT_IN_USAGE, FUNCTION_IN_FILE, rubric_file
from tunefork._core.errors import RefusedError, did_you_mean
from tunefork._core.sequences import Question, Response, Score
from tunefork._generation.hosts import Peers, as_first_rank_has_it, on_first_rank
from tunefork._generation.rewards.base import Reward, Sample, checked_scores
from tunefork._generation.rewards.built_in import open_built_in
from tunefork._generation.rewards.functions import FunctionOpener
from tunefork._generation.rewards.judge import Judge, JudgeModel

# A reward model's score of each text as the reply to its question. Every rank must call it.
Scorer = Callable[[Sequence[Question], Sequence[str]], list[float]]
# By a reward's label, its score of each sample.
Columns = dict[str, list[float | None]]


class Model(Reward):
    score: Scorer

    @property
    def needs_all_ranks(self) -> bool:
        return True

    def scores(self, samples: Sequence[Sample]) -> list[float | None]:
        scores = self.score([sample.question for sample in samples], [sample.text for sample in samples])
        return checked_scores(scores, samples, f"The reward model {self.name}")


class RewardSet:
    def __init__(self, rewards: Sequence[Reward], weights: Sequence[float], option: str = "--reward") -> None:
        self.option, self.names = option, [reward.name for reward in rewards]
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

    @property
    def has_judge(self) -> bool:
        return any(isinstance(reward, Judge) for reward in self._rewards.values())

    def use_judge(self, model: JudgeModel) -> None:
        for reward in self._rewards.values():
            if isinstance(reward, Judge):
                reward.model = model

    def check(self, questions: Iterable[Question]) -> None:
        """Refuse data that a reward cannot use. Call it for the training data and for the held-out data."""
        questions = list(questions)
        for reward in self._rewards.values():
            if seen := list(filter(reward.sees, questions)):
                reward.check(seen)

    def reads_column(self, name: str) -> bool:
        return any(reward.reads_column(name) for reward in self._rewards.values())

    def score(
        self,
        questions: Sequence[Question],
        responses: Sequence[Response],
        ids: Sequence[Any],
        ranks: Peers,
    ) -> list[Score]:
        """With rank 0 as the only host. All ranks call this, and all return or raise the same."""
        samples = [Sample(*each) for each in zip(questions, responses, ids, strict=True)]
        work = partial(self.on_host, samples)
        return self.combine(samples, [on_first_rank(ranks, work, self.if_stopped)] if self.any_on_host else [], ranks)

    @property
    def any_on_host(self) -> bool:
        return not all(reward.needs_all_ranks for reward in self._rewards.values())

    @property
    def if_stopped(self) -> str:
        """What to say of a stop signal during `on_host`."""
        labels = [reward.label for reward in self._rewards.values() if not reward.needs_all_ranks]
        return f"The reward {' or '.join(labels)} had not answered."

    def on_host(self, samples: Sequence[Sample]) -> Columns:
        """The scores that need neither the device nor other ranks. Any thread may call it."""
        return {label: _column(each, samples) for label, each in self._rewards.items() if not each.needs_all_ranks}

    def combine(self, samples: Sequence[Sample], by_host: Sequence[Columns], ranks: Peers) -> list[Score]:
        """Adds the other scores to what `on_host` gave for consecutive parts of the samples. All ranks call it."""
        columns = {
            label: as_first_rank_has_it(ranks, partial(_column, reward, samples))
            if reward.needs_all_ranks
            else [score for part in by_host for score in part[label]]
            for label, reward in self._rewards.items()
        }
        return [
            self._weigh(sample, {label: column[number] for label, column in columns.items()})
            for number, sample in enumerate(samples)
        ]

    def _weigh(self, sample: Sample, scores: dict[str, float | None]) -> Score:
        terms = [self._weights[label] * value for label, value in scores.items() if value is not None]
        by_reward: dict[str, float | None] = {}
        for label, reward in self._rewards.items():
            by_reward[label] = scores[label]
            by_reward |= {
                f"{label}/{name}": each for name, each in reward.details(sample.question, scores[label]).items()
            }
        return Score(sample.text, sum(terms) if terms else None, by_reward, sample.response)


def open_rewards(
    names: Sequence[str],
    weights: Sequence[float] | None = None,
    functions: FunctionOpener | None = None,
    option: str = "--reward",
) -> RewardSet:
    """Imports users' files, each once. A reward model waits for `load_models`, and a rubric for `use_judge`."""
    functions = functions or FunctionOpener()
    return RewardSet([_open(name, functions, option) for name in names], weights or [1.0] * len(names), option)


def _open(name: str, functions: FunctionOpener, option: str) -> Reward:
    if rubric := rubric_file(name):
        return Judge(name, rubric, option)
    if name.partition(":")[0] in BUILT_IN_REWARDS:
        return open_built_in(name, option)
    if is_given(name) or FUNCTION_IN_FILE.fullmatch(name):
        return functions(name, option[2:])
    if name.endswith((".py", ".py:")):
        raise RefusedError(f"{option} {name} names no function. Write {name.removesuffix(':')}:FUNCTION.")
    path = Path(name)
    is_hub_name = name.count("/") == 1 and name[0].isalnum() and ":" not in name and not path.exists()
    if path.is_dir() or is_hub_name:
        return Model(name, path.name, option)
    suggestion = "" if "/" in name or ":" in name else did_you_mean(name, BUILT_IN_REWARDS)
    raise RefusedError(
        f"Unknown reward {name!r}: it is not {BUILT_IN_USAGE}, FILE.py:FUNCTION, "
        f"or a reward model's folder or hub name.{suggestion}"
    )


def _column(reward: Reward, samples: Sequence[Sample]) -> list[float | None]:
    seen = [sample for sample in samples if reward.sees(sample.question)]
    scores = iter(reward.scores(seen) if seen else ())
    return [next(scores) if reward.sees(sample.question) else None for sample in samples]
