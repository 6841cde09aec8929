"""The settings of sampling and of rewards, which `grpo`, `ppo` and `eval` share."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from tunefork._config import TrainSettings
from tunefork._config.rewards import BUILT_IN_USAGE, RewardNames
from tunefork._config.types import comma_separated


class RolloutSettings(TrainSettings):
    """Sampling and rewards"""

    reward: RewardNames = Field(
        description=f"What scores a completion; one or more of {BUILT_IN_USAGE}, FILE.py:FUNCTION and a reward model."
    )
    reward_weights: Annotated[list[float] | None, BeforeValidator(comma_separated)] = None
    """What each reward is multiplied by, as in 1,0.5. Default: 1 each."""
    group_size: int = Field(8, ge=1)
    """Completions for each prompt."""
    max_new_tokens: int = Field(256, ge=1)
    """A completion is cut off after this many tokens."""
    temperature: float = Field(1, gt=0)
    """Logits are divided by this, in sampling and in training alike."""
    updates_per_rollout: int = Field(1, ge=1)
    """Steps that learn from the same completions."""
    clip: float = Field(0.2, gt=0, lt=1)
    """A probability is not pushed further than this share from what it was at sampling."""

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_rollout

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens

    @model_validator(mode="after")
    def _weights_suit_the_rewards(self) -> Self:
        weights = self.reward_weights
        if weights is not None and len(weights) != len(self.reward):
            raise ValueError(
                f"--reward-weights needs one number for each --reward: {len(self.reward)}, not {len(weights)}"
            )
        if weights is not None and not any(weights):
            raise ValueError("--reward-weights are all 0, which leaves nothing to learn from")
        return self
