"""The settings of `eval`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from tunefork._commands.common.settings import CheckpointSettings, InferenceSettings, MetricSettings, ReplySettings
from tunefork._config import flag
from tunefork._config.settings import RecordSettings
from tunefork._config.types import comma_separated


class EvalSettings(InferenceSettings, ReplySettings, MetricSettings, CheckpointSettings, RecordSettings):
    """Data and rewards"""

    max_length: int | None = Field(None, ge=2)
    """Longer records are cut on the right, and counted. Default: a run's own, or the model's context length."""
    window: int | None = Field(None, ge=2)
    """Split plain text into windows of this many tokens. Default: as in training."""
    micro_tokens: int | None = Field(None, ge=1)
    """Tokens in one micro-batch; changes speed and memory only. Default: from the device."""
    reward_weights: Annotated[list[float] | None, BeforeValidator(comma_separated)] = None
    """What each reward is multiplied by, as in 1,0.5. Default: 1 each."""
    group_size: int = Field(1, ge=1)
    """Replies to generate for each prompt."""

    @model_validator(mode="after")
    def _generating_has_a_reward(self) -> Self:
        for name in (*ReplySettings.model_fields, "reward_weights", "group_size"):
            if not self.reward and getattr(self, name) != EvalSettings.model_fields[name].default:
                raise ValueError(f"{flag(name)} is for generated replies, which need a --metric or --reward: add one")
        if self.group_size > 1 and not self.temperature:
            raise ValueError("--group-size would repeat the likeliest reply: add a --temperature, such as 1")
        return self
