"""The settings of `kto`."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import Field, model_validator

from tunefork._config import TrainSettings

if TYPE_CHECKING:
    from tunefork._objectives.kto.objective import Kto


class KtoSettings(TrainSettings):
    """KTO"""

    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    beta: float = Field(0.1, gt=0)
    """Scales the implicit rewards; a higher one keeps the model nearer its reference."""
    good_weight: float = Field(1, gt=0)
    """The weight of a good reply's loss. Raise it where good replies are the fewer."""
    bad_weight: float = Field(1, gt=0)
    """The weight of a bad reply's loss. Raise it where bad replies are the fewer."""

    def build_objective(self) -> "Kto":
        from tunefork._objectives.kto.objective import Kto

        return Kto(self)

    @model_validator(mode="after")
    def _step_has_another_record(self) -> Self:
        if self.batch_size < 2:
            raise ValueError(
                "KTO estimates its KL term from the other records of a step, so --batch-size must be at least 2. "
                "To save memory, lower --micro-tokens"
            )
        return self
