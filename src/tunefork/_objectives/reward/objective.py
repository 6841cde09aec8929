"""A reward model: the chosen conversation should score above the rejected one.

The Bradley-Terry loss, as in InstructGPT (Ouyang et al. 2022, arXiv:2203.02155).
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._core.sequences import Example
from tunefork._models.policy import Head
from tunefork._objectives.base import Batch, Forward, Group, Objective, StepContext, sequences_of
from tunefork._objectives.preference import RANKING_METRICS, bradley_terry, lead, ranking_sums
from tunefork._objectives.reward.settings import RewardSettings


class RewardModeling(Objective[RewardSettings, Group]):
    head = Head.SCORE

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self.weights = {"bradley_terry": 1.0} | ({"off_center": settings.centering} if settings.centering else {})

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Group]:
        counts = dict.fromkeys((*self.weights, *RANKING_METRICS), len(examples))
        return Batch([Group(example.sequences) for example in examples], counts)

    def sums(self, forward: Forward, groups: Sequence[Group]) -> Mapping[str, Tensor]:
        scores = forward(sequences_of(groups)).view(len(groups), 2)
        sums = {"bradley_terry": bradley_terry(lead(scores)).sum()}
        if "off_center" in self.weights:
            sums["off_center"] = off_center(scores).sum()
        return sums | ranking_sums(scores)


def off_center(scores: Tensor) -> Tensor:
    """Keeps each pair's scores centred on 0 (Eisenstein et al. 2023, arXiv:2312.09244)."""
    return scores.sum(1).square()
