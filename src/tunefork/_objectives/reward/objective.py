"""A reward model: the chosen conversation should score above the rejected one.

The Bradley-Terry loss, as in InstructGPT (Ouyang et al. 2022, arXiv:2203.02155).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tunefork._core.sequences import Example
from tunefork._devices import upload
from tunefork._models.policy import OutputKind
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext, sequences_of
from tunefork._objectives.preference import RANKING_METRICS, bradley_terry, lead, ranking_sums
from tunefork._objectives.reward.settings import RewardSettings


@dataclass(frozen=True, eq=False)
class ScoredPair(BatchItem):
    # The lead that the chosen side should have, as in Llama 2 (Touvron et al. 2023, arXiv:2307.09288).
    margin: float = 0


class RewardModeling(Objective[RewardSettings, ScoredPair]):
    output = OutputKind.SCORE

    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self.loss_weights = {"bradley_terry": 1.0} | ({"off_center": settings.centering} if settings.centering else {})

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[ScoredPair]:
        counts = dict.fromkeys((*self.loss_weights, *RANKING_METRICS), len(examples))
        return Batch([ScoredPair(example.sequences, example.margin) for example in examples], counts)

    def loss_sums(self, forward: Forward, items: Sequence[ScoredPair]) -> Mapping[str, Tensor]:
        scores = forward(sequences_of(items)).view(len(items), 2)
        margins = upload(np.array([item.margin for item in items], np.float32), scores.device)
        sums = {"bradley_terry": bradley_terry(lead(scores) - margins).sum()}
        if "off_center" in self.loss_weights:
            sums["off_center"] = off_center(scores).sum()
        return sums | ranking_sums(scores)


def off_center(scores: Tensor) -> Tensor:
    """Keeps each pair's scores centred on 0 (Eisenstein et al. 2023, arXiv:2312.09244)."""
    return scores.sum(1).square()
