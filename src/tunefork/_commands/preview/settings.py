"""The settings of `preview`."""

from pydantic import Field

from tunefork._config import DataSettings
from tunefork._generation.settings import RolloutSettings


class PreviewSettings(DataSettings):
    """With --method grpo or ppo"""

    max_new_tokens: int = Field(RolloutSettings.model_fields["max_new_tokens"].default, ge=1)
    """A prompt must leave room for this many tokens."""
