"""The settings that `eval` and `chat` share."""

from typing import Literal

from pydantic import Field

from tunefork._config import Settings
from tunefork._config.settings import PrecisionName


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

    max_new_tokens: int = Field(256, ge=1)
    """A reply is cut off after this many tokens."""
    temperature: float = Field(0, ge=0)
    """Logits are divided by this; 0 takes the likeliest token."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the sampling noise."""
