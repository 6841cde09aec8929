"""The settings of `eval` and `chat`, apart from the jobs so that `--help` stays quick."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tunefork._config import ModelSettings, PrecisionName, Settings, flag
from tunefork._methods.reinforcement import RewardNames
from tunefork._setting_types import Columns, Sources, comma_separated


class FrozenSettings(Settings):
    """Hardware"""

    device: str = "auto"
    """auto, cpu, cuda, rocm, xpu, npu, mps or a plug-in's name; add an index as in cuda:1."""
    precision: Literal["auto", PrecisionName] = "auto"
    """As for training."""
    plain: bool = False
    """Use no fast path."""


class ReplySettings(Settings):
    """Generating"""

    max_new_tokens: int = Field(256, ge=1)
    """A reply is cut off after this many tokens."""
    temperature: float = Field(0, ge=0)
    """Logits are divided by this; 0 takes the likeliest token."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the sampling noise."""


class ChatSettings(FrozenSettings, ReplySettings, ModelSettings):
    """Conversation"""

    system: str | None = None
    """A system message to open the conversation with."""


class EvalSettings(FrozenSettings, ReplySettings, ModelSettings):
    """Data and rewards"""

    data: Sources
    """One or more files, folders, globs or hub data sets."""
    columns: Columns = None
    """Which column plays which role, as in prompt=question,completion=answer. Default: a run's, for its own data."""
    max_length: int | None = Field(None, ge=2)
    """Longer records are cut on the right, and counted. Default: a run's own, or the model's context length."""
    window: int | None = Field(None, ge=2)
    """Split plain text into windows of this many tokens. Default: as in training."""
    skip_bad_rows: bool = False
    """Go on without the rows that cannot be used, and list them."""
    micro_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward pass; changes speed and memory only. Default: from the device."""
    reward: RewardNames | None = None
    """Generate replies and score them by number, exact, pattern:REGEX, FILE.py:FUNCTION or a reward model."""
    reward_weights: Annotated[list[float] | None, BeforeValidator(comma_separated)] = None
    """What each reward is multiplied by, as in 1,0.5. Default: 1 each."""
    group_size: int = Field(1, ge=1)
    """Replies to generate for each prompt."""

    @model_validator(mode="after")
    def _generating_has_a_reward(self) -> Self:
        for name in (*ReplySettings.model_fields, "reward_weights", "group_size"):
            if not self.reward and getattr(self, name) != EvalSettings.model_fields[name].default:
                raise ValueError(f"{flag(name)} is for generated replies, which need a --reward: add one")
        if self.group_size > 1 and not self.temperature:
            raise ValueError("--group-size would repeat the likeliest reply: add a --temperature, such as 1")
        return self
