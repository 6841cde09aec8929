"""The settings that `eval`, `predict`, `chat` and `export` share."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tunefork._config import Settings
from tunefork._config.rewards import BUILT_IN_USAGE, RewardNames
from tunefork._config.settings import JudgeSettings, ModelSettings, PrecisionName


def _step_or_word(value: object) -> object:
    if value in (None, "best", "last"):
        return value
    if not str(value).isdecimal():
        raise ValueError("expected best, last or the number of a step")
    return int(str(value))


CheckpointName = Annotated[int | str | None, BeforeValidator(_step_or_word)]


class CheckpointSettings(ModelSettings):
    """A run's model"""

    checkpoint: CheckpointName = None
    """best (by the held-out evaluations), last, or a step's number. Default: the finished run's model."""


class MetricSettings(JudgeSettings):
    """Metrics"""

    metric: RewardNames | None = Field(
        None, description=f"Score generated replies by {BUILT_IN_USAGE}, FILE.py:FUNCTION or a reward model."
    )


class InferenceSettings(Settings):
    """Hardware"""

    device: str = "auto"
    """auto, cpu, cuda, rocm, xpu, npu, mps or a plug-in's name; add an index as in cuda:1."""
    precision: Literal["auto", PrecisionName] = "auto"
    """As for training."""
    plain: bool = False
    """Use no fast path."""


class ReplySettings(Settings):
    """Generating"""

    max_new_tokens: int | None = Field(None, ge=1)
    """A reply is cut off after this many tokens. Default: room for the run's and the data's longest, at least 256."""
    temperature: float = Field(0, ge=0)
    """Logits are divided by this; 0 takes the likeliest token."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the sampling noise."""
