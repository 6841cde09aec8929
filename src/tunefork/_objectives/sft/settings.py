"""The settings of `sft`."""

from typing import TYPE_CHECKING

from tunefork._config import TrainSettings

if TYPE_CHECKING:
    from tunefork._objectives.sft.objective import Sft


class SftSettings(TrainSettings):
    """SFT"""

    def build_objective(self) -> "Sft":
        from tunefork._objectives.sft.objective import Sft

        return Sft(self)
