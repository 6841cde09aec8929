"""The settings of `export`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from tunefork._config import Settings
from tunefork._config.settings import PrecisionName
from tunefork._config.types import AbsolutePath, ModelName


def _step_or_word(value: object) -> object:
    if value in (None, "best", "last"):
        return value
    if not str(value).isdecimal():
        raise ValueError("expected best, last or the number of a step")
    return int(str(value))


class ExportSettings(Settings):
    """Export"""

    out: AbsolutePath
    """The folder to write the merged model to."""
    overwrite: bool = False
    """Replace the model that --out holds."""
    dtype: Literal["auto", PrecisionName] = "auto"
    """How the weights are stored. auto is as the base model's are, or fp32 where that would blur the update."""
    checkpoint: Annotated[int | str | None, BeforeValidator(_step_or_word)] = None
    """best (by held-out loss), last, or a step's number. Default: the finished run's model."""
    base: ModelName | None = None
    """Where the base model now is, if it has moved."""
    device: str = "auto"
    """The device that merges, one layer at a time. The model stays in host memory."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
