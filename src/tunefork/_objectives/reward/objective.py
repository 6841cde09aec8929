"""A reward model: the chosen conversation should score above the rejected one.

The Bradley-Terry loss, as in InstructGPT (Ouyang et al. 2022, arXiv:2203.02155).
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._core.sequences import Example
from tunefork._models.policy import OutputKind
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext, sequences_of
from tunefork._objectives.preference import RANKING_METRICS, bradley_terry, lead, ranking_sums
from tunefork._objectives.reward.settings import RewardSettings


class RewardModeling(Objective[RewardSettings, BatchItem]):
    output = OutputKind.SCORE

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self.loss_weights = {"bradley_terry": 1.0} | ({"off_center": settings.centering} if settings.centering else {})

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[BatchItem]:
        counts = dict.fromkeys((*self.loss_weights, *RANKING_METRICS), len(examples))
        return Batch([BatchItem(example.sequences) for example in examples], counts)

    def loss_sums(self, forward: Forward, items: Sequence[BatchItem]) -> Mapping[str, Tensor]:
        scores = forward(sequences_of(items)).view(len(items), 2)
        sums = {"bradley_terry": bradley_terry(lead(scores)).sum()}
        if "off_center" in self.loss_weights:
            sums["off_center"] = off_center(scores).sum()
        return sums | ranking_sums(scores)


def off_center(scores: Tensor) -> Tensor:
    """Keeps each pair's scores centred on 0 (Eisenstein et al. 2023, arXiv:2312.09244)."""
    return scores.sum(1).square()
