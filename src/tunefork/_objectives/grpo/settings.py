"""The settings of `grpo`."""

from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunefork._config import flag
from tunefork._generation.settings import RolloutSettings, ServerSettings

if TYPE_CHECKING:
    from tunefork._objectives.grpo.objective import Grpo


class GrpoSettings(ServerSettings, RolloutSettings):
    """GRPO"""

    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    loss: Literal["grpo", "dr_grpo", "dapo"] = "dapo"
    """What divides a token's loss: its completion's length, --max-new-tokens, or the step's mean length."""
    advantage: Literal["normalised", "centred", "leave_one_out"] = "normalised"
    """A reward less its group's mean, over the group's spread; not divided; or less the mean of the others (RLOO)."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or their geometric mean over a completion (GSPO)."""
    clip_high: float | None = Field(None, gt=0)
    """Another bound for probabilities that rise, as in 0.28. Default: --clip."""
    beta: float = Field(0, ge=0)
    """Weight of the KL divergence from the starting model. With 0, that model is never run."""

    def build_objective(self) -> "Grpo":
        from tunefork._objectives.grpo.objective import Grpo

        return Grpo(self)

    @field_validator("group_size")
    @classmethod
    def _completions_can_be_compared(cls, size: int) -> int:
        if size < 2:
            raise ValueError("a completion is compared with the others of its group, so give 2 or more, or use ppo")
        return size

    @model_validator(mode="after")
    def _ratios_can_move(self) -> Self:
        for name in ("clip", "clip_high", "ratio"):
            if self.updates_per_rollout == 1 and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"{flag(name)} changes nothing with one update for each rollout, where every ratio is 1: "
                    "leave it out, or give --updates-per-rollout 2 or more"
                )
        return self
