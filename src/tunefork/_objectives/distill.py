"""Distillation: at each target, the student learns the teacher's whole distribution.

On the student's own samples it is GKD (Agarwal et al. 2024, arXiv:2306.13649). No gradient goes through the sampling.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from tunefork._config import flag
from tunefork._config.settings import TeacherModel
from tunefork._config.types import ModelName
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example
from tunefork._generation.settings import ServerSettings
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, Objective, StepContext, sequences_of
from tunefork._objectives.rollout import Episode, Rollout, make_episodes, per_token_on, truncated_weights

if TYPE_CHECKING:
    from torch import Tensor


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

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens if self.on_policy else 0

    @property
    def completions_per_prompt(self) -> int:
        return self.group_size

    @property
    def teacher_model(self) -> TeacherModel:
        return TeacherModel(self.teacher, self.teacher_revision, self.teacher_quantize)

    @model_validator(mode="after")
    def _options_have_a_part(self) -> Self:
        def is_set(name: str) -> bool:
            return getattr(self, name) != DistillSettings.model_fields[name].default

        if is_set("jsd_beta") and self.loss != "jsd":
            raise ValueError("--jsd-beta needs --loss jsd")
        if self.on_policy and self.ce_share:
            raise ValueError("--ce-share needs the data's replies, and --on-policy learns on the student's own")
        for name in (
            () if self.on_policy else filter(is_set, ("group_size", "max_new_tokens", "sampler", "rollout_lag"))
        ):
            raise ValueError(f"{flag(name)} is for the student's own replies: add --on-policy")
        return self


class Distillation(Objective[DistillSettings, Episode]):
    loss_weights: Mapping[str, float] = {"distillation": 1.0}

    def __init__(self, settings: DistillSettings) -> None:
        from tunefork._kernels.divergences import Divergence  # Imports torch.

        super().__init__(settings)
        kind = settings.loss or ("reverse_kl" if settings.on_policy else "forward_kl")
        beta = {"forward_kl": 0, "reverse_kl": 1, "jsd": settings.jsd_beta}[kind]
        self._divergence = Divergence(beta, settings.temperature, settings.ce_share)

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Episode]:
        if not self.settings.on_policy:
            items = make_episodes([BatchItem([each]) for example in examples for each in example.sequences], {})
            return Batch(items, self._counts(items, "nll"))
        rollout = Rollout.generate(examples, context, step)
        items = make_episodes(rollout.items(), {"sampled_logprobs": rollout.sampled_logprobs()})
        others = ("sampler_gap", "sampler_truncated") if self.settings.is_off_policy else ("sampler_gap",)
        return rollout.batch(items, self._counts(items, *others), {})

    @staticmethod
    def _counts(items: Sequence[Episode], *others: str) -> dict[str, float]:
        return dict.fromkeys(("distillation", "divergence", "nll", *others), sum(each.target_count for each in items))

    def loss_sums(self, forward: Forward, items: Sequence[Episode]) -> Mapping[str, Tensor]:
        assert self.teacher is not None
        losses, divergences, logprobs = forward(sequences_of(items), read=self.teacher.readout(self._divergence)).T
        sums, logprobs = {"divergence": divergences.sum()}, logprobs.detach()
        if not self.settings.on_policy:
            return {"distillation": losses.sum(), **sums, "nll": -logprobs.sum()}
        gaps = logprobs - per_token_on(logprobs.device, items)["sampled_logprobs"]
        sums["sampler_gap"] = gaps.abs().sum()
        if self.settings.is_off_policy:
            # The divergence is exact at each position, so only the tokens before it were drawn off policy.
            earlier = torch.cat([own.cumsum(0) - own for own in gaps.split([each.target_count for each in items])])
            weights, sums["sampler_truncated"] = truncated_weights(earlier)
            losses = losses * weights
        return {"distillation": losses.sum(), **sums}


METHOD = Method(
    "Teach a model the distribution of another.",
    DistillSettings,
    Distillation,
    takes="replies",
    measures={
        "loss": {
            "teacher",
            "teacher_revision",
            "teacher_quantize",
            "on_policy",
            "loss",
            "jsd_beta",
            "temperature",
            "ce_share",
            "max_new_tokens",
        }
    },
)
