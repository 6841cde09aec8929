"""A reward model: the chosen conversation should score above the rejected one.

The Bradley-Terry loss, as in InstructGPT (Ouyang et al. 2022, arXiv:2203.02155).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from tunefork._config import TrainSettings
from tunefork._core.sequences import Example, OutputKind
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, Objective, StepContext, sequences_of, upload
from tunefork._objectives.preference import RANKING_METRICS, bradley_terry, lead, ranking_sums

if TYPE_CHECKING:
    from torch import Tensor


class RewardSettings(TrainSettings):
    """Reward model"""

    default_lrs: ClassVar[tuple[float, float]] = 1e-4, 1e-5

    centering: float = Field(0, ge=0)
    """The weight of a penalty that keeps the scores centred on 0, as in 0.01."""


@dataclass(frozen=True, eq=False)
class ScoredPair(BatchItem):
    # The lead that the chosen side should have, as in Llama 2 (Touvron et al. 2023, arXiv:2307.09288).
    margin: float = 0


class RewardModeling(Objective[RewardSettings, ScoredPair]):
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


METHOD = Method(
    "Train a model to score replies, from pairs.",
    RewardSettings,
    RewardModeling,
    takes="whole_pairs",
    head=OutputKind.SCORE,
    measures={"loss": {"centering"}, "accuracy": set()},
)
