"""The settings of `predict`."""

from pydantic import Field

from tunefork._commands.common.settings import CheckpointSettings, InferenceSettings, MetricSettings, ReplySettings
from tunefork._config import LaunchSettings
from tunefork._config.settings import RecordSettings
from tunefork._config.types import AbsolutePath


class PredictSettings(
    LaunchSettings, InferenceSettings, ReplySettings, MetricSettings, CheckpointSettings, RecordSettings
):
    """Predictions"""

    out: AbsolutePath
    """The JSON Lines file to write. The same command goes on where it stopped."""
    overwrite: bool = False
    """Begin again, and replace what --out holds."""
    max_length: int | None = Field(None, ge=2)
    """A longer prompt gets no prediction. Default: what the model's context leaves beside --max-new-tokens."""
