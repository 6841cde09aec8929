"""What the settings of `classify`, `embed` and `rerank` share."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from tunefork._config import TrainSettings, flag

_FOR_A_LANGUAGE_MODEL = ("system", "tools", "chat_template", "template_args", "window", "train_tokens", "eval_metric")
# The width for which `encoder_lrs` are given.
_NARROW = 384


class HeadSettings(TrainSettings):
    """Steps"""

    # With an adapter, and without.
    encoder_lrs: ClassVar[tuple[float, float]]

    batch_size: int = Field(32, ge=1)
    """Records in one optimizer step, over all devices. Gradient accumulation is automatic."""

    def encoder_lr(self, width: int) -> float:
        """A wider encoder is also deeper, and diverges at a rate that suits a small one."""
        lr = self.encoder_lrs[self.adapter == "none"] * min(1, _NARROW / width) ** 2
        return float(f"{lr:.2g}")

    @model_validator(mode="after")
    def _nothing_is_for_a_language_model(self) -> Self:
        for name in _FOR_A_LANGUAGE_MODEL:
            if getattr(self, name):
                raise ValueError(f"{flag(name)} is for a model that writes text: leave it out")
        if self.adapter == "eva":
            raise ValueError("--adapter eva is for a model that writes text: use lora, dora or none")
        return self
