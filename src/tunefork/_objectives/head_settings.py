"""What the settings of `classify`, `embed` and `rerank` share."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tunefork._config import ModelSettings, Settings, TrainSettings, flag
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._core.heads import Pooling

Problem = Literal["auto", "label", "labels", "number"]

_FOR_A_LANGUAGE_MODEL = ("system", "tools", "chat_template", "template_args", "window", "train_tokens", "eval_metric")
# The width for which `encoder_lrs` are given.
_NARROW = 384


@dataclass(frozen=True)
class WantedHead:
    """What a method asks of the `Head` that it trains. What it leaves open follows from the model and the data."""

    problem: Problem = "auto"
    pooling: Pooling | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    # The most dimensions that a loss reads of an embedding.
    least_width: int = 0
    random_negatives: int = 4


class DeclaresHead(Settings):
    """Of a job that may give its model another head. Any other job keeps the model's own."""

    @property
    def wanted_head(self) -> WantedHead:
        return WantedHead()


class HeadSettings(TrainSettings, DeclaresHead):
    """Steps"""

    # With an adapter, and without.
    encoder_lrs: ClassVar[tuple[float, float]]

    batch_size: int = Field(32, ge=1)
    """Records in one optimizer step, over all devices. Gradient accumulation is automatic."""

    def encoder_lr(self, width: int) -> float:
        return self._encoder_lr(self.adapter, width)

    @classmethod
    def _encoder_lr(cls, adapter: str, width: int) -> float:
        """A wider encoder is also deeper, and diverges at a rate that suits a small one."""
        lr = cls.encoder_lrs[adapter == "none"] * min(1, _NARROW / width) ** 2
        return float(f"{lr:.2g}")

    @classmethod
    def defaults_under(cls, stored: Mapping[str, Any], choice: str) -> dict[str, Any]:
        """The rate follows from the adapter and the model together."""
        defaults = super().defaults_under(stored, "adapter")
        width = _encoder_width(stored) if defaults else None
        return {"lr": cls._encoder_lr(stored["adapter"], width)} if width else defaults

    @model_validator(mode="after")
    def _nothing_is_for_a_language_model(self) -> Self:
        for name in _FOR_A_LANGUAGE_MODEL:
            if getattr(self, name):
                raise ValueError(f"{flag(name)} is for a model that writes text: leave it out")
        if self.adapter == "eva":
            raise ValueError("--adapter eva is for a model that writes text: use lora, dora or none")
        return self


def _encoder_width(stored: Mapping[str, Any]) -> int | None:
    """Of the model in a run's settings. None for a decoder."""
    from tunefork._models.head_files import ENCODERS
    from tunefork._models.location import locate_model, read_json, refusing_unreadable

    with suppress(RefusedError):  # The model may be gone, and --model may name another.
        place = {name: stored.get(name) for name in ("model", "revision", "base")}
        files = locate_model(read_settings(ModelSettings, place)).base_files
        with refusing_unreadable(files.name):
            config = read_json(files, "config.json")
        if config.get("model_type") in ENCODERS and not config.get("is_decoder"):
            return config.get("hidden_size") or config.get("dim")
    return None
