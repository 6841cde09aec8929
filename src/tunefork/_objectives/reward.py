"""A reward model: the chosen conversation should score above the rejected one."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._losses.preference import bradley_terry, lead, off_center
from tunefork._methods.preference import RewardSettings
from tunefork._models.policy import Head
from tunefork._objectives.base import Batch, Forward, Group, Objective, Scout, sequences_of
from tunefork._objectives.sides import RANKING_FIGURES, ranking_sums
from tunefork._sequences import Example


class Reward(Objective[RewardSettings, Group]):
    head = Head.SCORE

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self.weights = {"bradley_terry": 1.0} | ({"off_center": settings.centering} if settings.centering else {})

    def prepare(self, examples: Sequence[Example], scout: Scout, step: int) -> Batch[Group]:
        counts = dict.fromkeys((*self.weights, *RANKING_FIGURES), len(examples))
        return Batch([Group(example.sequences) for example in examples], counts)

    def sums(self, forward: Forward, groups: Sequence[Group]) -> Mapping[str, Tensor]:
        scores = forward(sequences_of(groups)).view(len(groups), 2)
        sums = {"bradley_terry": bradley_terry(lead(scores)).sum()}
        if "off_center" in self.weights:
            sums["off_center"] = off_center(scores).sum()
        return sums | ranking_sums(scores)
