"""The settings of `ppo`."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from tunefork._generation.settings import RolloutSettings

if TYPE_CHECKING:
    from tunefork._objectives.ppo.objective import Ppo


class PpoSettings(RolloutSettings):
    """PPO"""

    default_lrs: ClassVar[tuple[float, float]] = 3e-5, 3e-6

    group_size: int = Field(1, ge=1)
    """Completions for each prompt."""
    updates_per_rollout: int = Field(4, ge=1)
    """Steps that learn from the same completions."""
    beta: float = Field(0.05, ge=0)
    """Each token's reward loses this times its log-ratio to the starting model. With 0, that model is never run."""
    value_clip: float = Field(0.2, gt=0)
    """A value is not pushed further than this from what it was at sampling."""
    value_weight: float = Field(0.1, gt=0)
    """Weight of the value loss beside the policy loss."""
    gamma: float = Field(1, gt=0, le=1)
    """A reward is discounted by this for each token before it."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """With 0 an advantage trusts the next value; with 1, only the rewards that followed."""

    def build_objective(self) -> "Ppo":
        from tunefork._objectives.ppo.objective import Ppo

        return Ppo(self)
