"""What GRPO and PPO share: sampled and judged completions, and their figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from tunefork._devices import upload
from tunefork._methods.reinforcement import RolloutSettings
from tunefork._objectives.base import Batch, Group, Objective, Scout
from tunefork._sequences import Completion, Example, Judgement
from tunefork._terminal import warn

_PROMPTS_SHOWN = 2
_COMPLETIONS_SHOWN = 4
_ROLLOUTS_BEFORE_WARNING = 3

S = TypeVar("S", bound=RolloutSettings)


@dataclass(frozen=True, eq=False)
class Episode(Group):
    """One completion after its prompt."""

    # By name, a number for each of its tokens.
    columns: Mapping[str, Tensor]


def columns_on(device: torch.device, episodes: Sequence[Episode]) -> dict[str, Tensor]:
    """Each column, episode after episode, in one copy to the device."""
    names = list(episodes[0].columns)
    table = torch.stack([torch.cat([episode.columns[name] for episode in episodes]) for name in names])
    return dict(zip(names, upload(table, device), strict=True))


@dataclass(frozen=True)
class Rollout:
    examples: Sequence[Example]
    completions: Sequence[Sequence[Completion]]
    judgements: Sequence[Sequence[Judgement]]

    @classmethod
    def draw(cls, examples: Sequence[Example], scout: Scout, step: int) -> Self:
        completions = scout.sample(examples, step)
        return cls(examples, completions, scout.judge(examples, completions))

    def groups(self) -> list[Group]:
        """One for each completion, prompt after prompt."""
        return [
            Group([completion.after(example.sequences[0].ids)])
            for example, completions in zip(self.examples, self.completions, strict=True)
            for completion in completions
        ]

    def rewards(self) -> Tensor:
        """A row for each prompt, with NaN where no reward had an opinion."""
        rows = [[torch.nan if each.reward is None else each.reward for each in row] for row in self.judgements]
        return torch.tensor(rows, dtype=torch.float32)

    def batch(
        self, episodes: Sequence[Episode], counts: Mapping[str, float], known: Mapping[str, float]
    ) -> Batch[Episode]:
        """A method's own groups and sums, with the rollout's figures and samples."""
        figures: dict[str, list[float]] = defaultdict(list)
        for name, value in self._figures():
            if value is not None:
                figures[name].append(value)
        return Batch(
            episodes,
            {name: len(values) for name, values in figures.items()} | dict(counts),
            {name: float(sum(values)) for name, values in figures.items()} | dict(known),
            list(self._samples()),
        )

    def _figures(self) -> Iterator[tuple[str, float | None]]:
        for completions, judgements in zip(self.completions, self.judgements, strict=True):
            for completion, judgement in zip(completions, judgements, strict=True):
                yield from _rewards_by_name(judgement).items()
                yield "no_reward", judgement.reward is None
                yield "completion_length", len(completion.ids)
                yield "cut_off", not completion.has_stopped
            rewards = [each.reward for each in judgements if each.reward is not None]
            yield "reward_spread", stdev(rewards) if len(rewards) > 1 else None

    def _samples(self) -> Iterator[dict[str, Any]]:
        for example, judgements in zip(self.examples[:_PROMPTS_SHOWN], self.judgements, strict=False):
            assert example.question is not None
            for judgement in judgements[:_COMPLETIONS_SHOWN]:
                yield {"prompt": example.question.prompt, "completion": judgement.text, **_rewards_by_name(judgement)}


class RolloutObjective(Objective[S, Episode]):
    _rollouts = 0
    _has_had_signal = False

    def note_signal(self, has_signal: bool) -> None:
        """Call it for each training rollout, with whether its rewards prefer any completion to another."""
        self._rollouts += 1
        self._has_had_signal |= has_signal
        if self._rollouts == _ROLLOUTS_BEFORE_WARNING and not self._has_had_signal:
            warn(
                f"{self._rollouts} rollouts in a row gave nothing to learn from: the rewards were equal or None. "
                "Read samples.jsonl, and try a reward that the model can earn, or more --max-new-tokens."
            )

    def prepare_evaluation(self, examples: Sequence[Example], scout: Scout) -> Batch[Episode]:
        """Every evaluation has the same noise, so a change in the reward is a change in the model."""
        rollout = Rollout.draw(examples, scout, step=0)
        rewards = [each.reward for row in rollout.judgements for each in row if each.reward is not None]
        return rollout.batch([], {"loss": len(rewards)}, {"loss": 0.0 - sum(rewards)})


def _rewards_by_name(judgement: Judgement) -> dict[str, float | None]:
    opinions = judgement.opinions if len(judgement.opinions) > 1 else {}
    return {"reward": judgement.reward, **{f"reward/{name}": value for name, value in opinions.items()}}
