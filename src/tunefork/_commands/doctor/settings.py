"""The settings of `doctor`."""

from pydantic import Field

from tunefork._config import LaunchSettings
from tunefork._config.types import ModelName


class DoctorSettings(LaunchSettings):
    """Checks"""

    device: str = "auto"
    """The device to test, as for training."""
    model: ModelName | None = None
    """Use this model's widths and vocabulary. Only its config is read."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    time_limit: float | None = Field(None, gt=0)
    """Seconds after which a probe counts as hung."""
    compile: bool = False
    """Also try the kernels that must be compiled, which takes minutes."""
