"""The settings of `distill`."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from tunefork._config import ModelSettings, flag
from tunefork._config.types import ModelName
from tunefork._generation.settings import ServerSettings

if TYPE_CHECKING:
    from tunefork._objectives.distill.objective import Distillation


class DistillSettings(ServerSettings):
    """Distillation"""

    teacher: ModelName
    """A hub name, a model folder or a run's folder. Its tokenizer must give the student's ids."""
    teacher_revision: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The branch, tag or commit of a teacher on the hub."""
    teacher_quantize: Literal["none", "nf4"] = "none"
    """Hold the teacher's linear layers and experts in 4 bits."""
    on_policy: bool = False
    """Learn on the student's own replies to the prompts, and not on the data's."""
    loss: Literal["forward_kl", "reverse_kl", "jsd"] | None = None
    """The divergence from the teacher. Default: forward_kl, or with --on-policy reverse_kl."""
    jsd_beta: float = Field(0.5, gt=0, lt=1)
    """With jsd, the teacher's share of the mixture. Near 0 it acts as forward_kl, and near 1 as reverse_kl."""
    temperature: float = Field(1, gt=0)
    """Both models' logits are divided by this, in the divergence and in sampling."""
    ce_share: float = Field(0, ge=0, lt=1)
    """The share of the loss that is plain cross-entropy on the data's tokens."""
    group_size: int = Field(1, ge=1)
    """With --on-policy, the replies for each prompt."""
    max_new_tokens: int = Field(256, ge=1)
    """With --on-policy, a reply is cut off after this many tokens."""

    def build_objective(self) -> "Distillation":
        from tunefork._objectives.distill.objective import Distillation

        return Distillation(self)

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens if self.on_policy else 0

    @property
    def completions_per_prompt(self) -> int:
        return self.group_size

    @property
    def teacher_settings(self) -> ModelSettings:
        return ModelSettings(
            model=self.teacher, revision=self.teacher_revision, trust_remote_code=self.trust_remote_code
        )

    @model_validator(mode="after")
    def _options_have_a_part(self) -> Self:
        def is_set(name: str) -> bool:
            return getattr(self, name) != DistillSettings.model_fields[name].default

        if is_set("jsd_beta") and self.loss != "jsd":
            raise ValueError("--jsd-beta needs --loss jsd")
        if self.on_policy and self.ce_share:
            raise ValueError("--ce-share needs the data's replies, and --on-policy learns on the student's own")
        for name in () if self.on_policy else filter(is_set, ("group_size", "max_new_tokens", "sampler")):
            raise ValueError(f"{flag(name)} is for the student's own replies: add --on-policy")
        return self
