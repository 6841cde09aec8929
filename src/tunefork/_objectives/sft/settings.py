"""The settings of `sft`."""

from typing import Any

from tunefork._config import TrainSettings


class SftSettings(TrainSettings):
    """SFT"""

    def build_objective(self) -> Any:
        from tunefork._objectives.sft.objective import Sft

        return Sft(self)
