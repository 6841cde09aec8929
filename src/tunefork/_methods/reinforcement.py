"""The settings of the methods that learn from the model's own replies."""

from pydantic import Field

from tunefork._config import TrainSettings


class RolloutSettings(TrainSettings):
    """Sampling and rewards"""

    reward: list[str]
    """What scores a completion."""
    group_size: int = Field(8, ge=1)
    """Completions for each prompt."""
    max_new_tokens: int = Field(256, ge=1)
    """A completion is cut off after this many tokens."""
    temperature: float = Field(1, gt=0)
    """Logits are divided by this, in sampling and in training alike."""
    updates_per_rollout: int = Field(1, ge=1)
    """Steps that learn from the same completions."""

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_rollout

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens


class GrpoSettings(RolloutSettings):
    """GRPO"""


class PpoSettings(RolloutSettings):
    """PPO"""
