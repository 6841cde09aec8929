"""The settings of `sft`."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import model_validator

from tunefork._config import TrainSettings
from tunefork._config.rewards import function_or

if TYPE_CHECKING:
    from tunefork._objectives.sft.objective import Sft


class SftSettings(TrainSettings):
    """SFT"""

    loss: Annotated[str, function_or("nll", "dft")] = "nll"
    """nll; dft, which weighs each token by its probability; or FILE.py:FUNCTION, from log-probabilities to losses."""

    @model_validator(mode="after")
    def _adapter_leaves_the_loss_open(self) -> Self:
        if self.loss != "nll" and self.adapter == "cpt":
            raise ValueError("--adapter cpt brings its own loss: leave out --loss")
        return self

    def build_objective(self) -> "Sft":
        from tunefork._objectives.sft.objective import Sft

        return Sft(self)
