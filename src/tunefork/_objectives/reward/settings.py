"""The settings of `reward`."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from tunefork._config import TrainSettings

if TYPE_CHECKING:
    from tunefork._objectives.reward.objective import RewardModeling


class RewardSettings(TrainSettings):
    """Reward model"""

    default_lrs: ClassVar[tuple[float, float]] = 1e-4, 1e-5

    centering: float = Field(0, ge=0)
    """The weight of a penalty that keeps the scores centred on 0, as in 0.01."""

    def build_objective(self) -> "RewardModeling":
        from tunefork._objectives.reward.objective import RewardModeling

        return RewardModeling(self)
