"""The settings of `dpo`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo, field_validator, model_validator

from tunefork._config import TrainSettings

if TYPE_CHECKING:
    from tunefork._objectives.dpo.objective import Dpo

WITH_REFERENCE = ("sigmoid", "hinge", "ipo", "robust", "bco_pair", "apo_zero", "apo_down")
WITHOUT_REFERENCE = ("orpo", "cpo", "simpo")
LOSSES = (*WITH_REFERENCE, "sft", *WITHOUT_REFERENCE)
_SMOOTHED = ("robust", "cpo", "simpo")

# For each setting, a loss that needs a default of its own, that default, and the default of all other losses.
_DEFAULTS_BY_LOSS = {
    "beta": ("simpo", 2.0, 0.1),
    "label_smoothing": ("robust", 0.1, 0.0),
    "simpo_margin": ("simpo", 0.5, 0.0),
}


def _read_mix(value: object) -> dict[str, object]:
    parts = value.split(",") if isinstance(value, str) else value
    if isinstance(parts, Mapping):
        terms = list(parts.items())
    elif isinstance(parts, list | tuple):
        split = (str(part).partition("=") for part in parts)
        terms = [(name.strip(), weight.strip() if has_weight else 1) for name, has_weight, weight in split]
    else:
        terms = []
    if not 0 < len(terms) == len(dict(terms)):
        raise ValueError("expected a loss, or a mix that names each loss once, as in sigmoid=1,sft=0.2")
    for name, _ in terms:
        if name not in LOSSES:
            raise ValueError(f"there is no loss {name!r}; choose from {', '.join(LOSSES)}")
    return dict(terms)


def _write_mix(mix: Mapping[str, float]) -> str:
    """As text, which keeps the order in which the terms are added."""
    return ",".join(name if weight == 1 else f"{name}={weight}" for name, weight in mix.items())


Mix = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_read_mix), PlainSerializer(_write_mix)]


class DpoSettings(TrainSettings):
    """DPO"""

    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    loss: Mix = Field("sigmoid", validate_default=True)
    """sigmoid, hinge, ipo, robust, bco_pair, apo_zero, apo_down, sft, or a weighted mix as in sigmoid=1,sft=0.2.
    orpo, cpo and simpo need no reference model."""
    beta: float = Field(None, gt=0, validate_default=True)
    """Scales the implicit rewards; a higher one keeps the model nearer its reference. Default: 0.1, or 2 for simpo."""
    label_smoothing: float = Field(None, ge=0, lt=0.5, validate_default=True)
    """For robust, cpo and simpo: the share of pairs taken to be the wrong way round. Default: 0, or 0.1 for robust."""
    simpo_margin: float = Field(None, ge=0, validate_default=True)
    """The lead in reward that simpo asks of the chosen reply. Default: 0.5."""

    def build_objective(self) -> "Dpo":
        from tunefork._objectives.dpo.objective import Dpo

        return Dpo(self)

    @classmethod
    def defaults_under(cls, stored: Mapping[str, Any], choice: str) -> dict[str, Any]:
        if choice != "loss":
            return super().defaults_under(stored, choice)
        mix = str(stored.get("loss"))
        return {name: own if loss in mix else usual for name, (loss, own, usual) in _DEFAULTS_BY_LOSS.items()}

    @property
    def is_reference_free(self) -> bool:
        return any(name in WITHOUT_REFERENCE for name in self.loss)

    @field_validator(*_DEFAULTS_BY_LOSS, mode="before")
    @classmethod
    def _default_suits_the_loss(cls, value: object, info: ValidationInfo) -> object:
        if value is not None:
            return value
        loss, own, usual = _DEFAULTS_BY_LOSS[str(info.field_name)]
        return own if loss in info.data.get("loss", ()) else usual

    @model_validator(mode="after")
    def _options_suit_the_loss(self) -> Self:
        ranking = [name for name in self.loss if name != "sft"]
        if self.is_reference_free and len(ranking) > 1:
            raise ValueError(
                f"--loss mixes {' and '.join(ranking)}, which define the reward and --beta differently: "
                "orpo, cpo and simpo can each be mixed only with sft"
            )
        if self.label_smoothing and not self.loss.keys() & _SMOOTHED:
            raise ValueError(
                f"--label-smoothing has no part in {_write_mix(self.loss)}: set it to 0, or use --loss robust, "
                "cpo or simpo"
            )
        if self.simpo_margin and "simpo" not in self.loss:
            raise ValueError(f"--simpo-margin has no part in {_write_mix(self.loss)}: set it to 0, or use --loss simpo")
        return self
