"""GRPO: a completion is reinforced by how its reward compares with the others for the same prompt.

Shao et al. 2024, arXiv:2402.03300. What divides the loss can instead be DAPO's (Yu et al. 2025, arXiv:2503.14476) or
Dr. GRPO's (Liu et al. 2025, arXiv:2503.20783), and `--ratio sequence` is GSPO (Zheng et al. 2025, arXiv:2507.18071).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunefork._config import flag
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example
from tunefork._generation.settings import RolloutSettings, ServerSettings
from tunefork._objectives.base import REWARD_MEASURE, Batch, Forward, Method, StepContext, sequences_of
from tunefork._objectives.rollout import (
    Episode,
    Rollout,
    RolloutObjective,
    by_item,
    clipped_surrogate,
    make_episodes,
    per_token_on,
    truncated_weights,
)

if TYPE_CHECKING:
    from torch import Tensor


class GrpoSettings(ServerSettings, RolloutSettings):
    """GRPO"""

    # Short runs of small models gain from a much higher rate, but Open R1's recipe for larger ones has this one.
    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    loss: Literal["grpo", "dr_grpo", "dapo"] = "dapo"
    """What divides a token's loss: its completion's length, --max-new-tokens, or the step's mean length."""
    advantage: Literal["normalised", "centred", "leave_one_out"] = "normalised"
    """A reward less its group's mean, over the group's spread; not divided; or less the mean of the others (RLOO)."""
    ratio: Literal["token", "sequence"] = "token"
    """Clip each token's ratio, or their geometric mean over a completion (GSPO)."""
    clip_high: float | None = Field(None, gt=0)
    """Another bound for probabilities that rise, as in 0.28. Default: --clip."""
    beta: float = Field(0, ge=0)
    """Weight of the KL divergence from the starting model. With 0, that model is never run."""
    resample: int = Field(0, ge=0, le=100)
    """Draw up to this many more batches of prompts in a step, to replace the groups whose rewards all tie (DAPO)."""

    @property
    def spare_batches(self) -> int:
        return self.resample

    @field_validator("group_size")
    @classmethod
    def _completions_can_be_compared(cls, size: int) -> int:
        if size < 2:
            raise ValueError("a completion is compared with the others of its group, so give 2 or more, or use ppo")
        return size

    @model_validator(mode="after")
    def _ratios_can_move(self) -> Self:
        for name in ("clip", "clip_high", "ratio"):
            if self.updates_per_rollout == 1 and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"{flag(name)} changes nothing with one update for each rollout, where every ratio is 1: "
                    "leave it out, or give --updates-per-rollout 2 or more"
                )
        return self


class Grpo(RolloutObjective[GrpoSettings]):
    loss_weights: Mapping[str, float] = {"policy_loss": 1.0}

    @property
    def needs_reference(self) -> bool:
        return self.settings.beta > 0

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Episode]:
        settings = self.settings
        # The metrics are those of the first draw, since a choice among groups would flatter the reward.
        first = rollout = Rollout.generate(examples, context, step)
        spare, masks = 0, settings.mask_cut_off
        while spare < settings.resample and any(rollout.tied(masks)):
            spare += 1
            rollout = rollout.with_ties_replaced(Rollout(*context.spare_rollout(step, spare)), masks)
        items = rollout.items()  # One for each completion.
        advantages = group_advantages(rollout.rewards(), settings.advantage).flatten().tolist()
        masked = [masks and each for each in rollout.cut_off()]
        advantages = [0.0 if is_masked else each for each, is_masked in zip(advantages, masked, strict=True)]
        self.note_signal(any(advantages))
        all_lengths = [item.target_count for item in items]
        tokens = sum(length for length, is_masked in zip(all_lengths, masked, strict=True) if not is_masked)
        divisors = {"grpo": len(items), "dr_grpo": len(items) * settings.max_new_tokens, "dapo": tokens}
        counts = {"policy_loss": divisors[settings.loss], "clipped": tokens, "tied": len(examples)}
        known = {"tied": float(sum(first.tied(masks)))}
        if settings.resample:
            counts |= {"still_tied": len(examples), "spare_batches": 1}
            known |= {"still_tied": sum(rollout.tied(masks)), "spare_batches": spare}

        # Without a KL term, an advantage of 0 adds nothing to any sum. A step still needs one micro-batch.
        has_kl = self.needs_reference and tokens > 0
        kept = [number for number, each in enumerate(advantages) if each or (has_kl and not masked[number])] or [0]
        items, sampled = [items[number] for number in kept], rollout.sampled_logprobs()
        counts["sampler_gap"] = sum(all_lengths[number] for number in kept)
        if settings.is_off_policy:
            counts["sampler_truncated"] = counts["sampler_gap"]
        per_token = {
            "sampled_logprobs": [sampled[number] for number in kept],
            "advantage": [torch.full([all_lengths[number]], advantages[number]) for number in kept],
            "length": [torch.full([all_lengths[number]], float(all_lengths[number])) for number in kept],
        }
        if settings.updates_per_rollout > 1:
            # Not the sampler's: its cache rounds in another way, and the first ratios would not be 1.
            per_token["old_logprobs"] = by_item(items, context.forward_no_grad(items, settings.temperature))
        if has_kl:
            per_token["ref_logprobs"] = by_item(items, context.reference_forward(items, settings.temperature))
            counts["kl"] = tokens
        return first.batch(make_episodes(items, per_token), counts, known)

    def loss_sums(self, forward: Forward, items: Sequence[Episode]) -> Mapping[str, Tensor]:
        settings = self.settings
        # Every tensor is (completion tokens,): flat, with no padding.
        logprobs = forward(sequences_of(items), settings.temperature)
        per_token = per_token_on(logprobs.device, items)
        old_logprobs = per_token.get("old_logprobs", logprobs.detach())
        token_log_ratios = log_ratios = logprobs - old_logprobs
        if settings.ratio == "sequence":
            lengths = [item.target_count for item in items]
            log_ratios = torch.cat([own.mean().expand_as(own) for own in log_ratios.split(lengths)])
        losses, is_clipped = clipped_surrogate(
            log_ratios, per_token["advantage"], settings.clip, settings.clip_high or settings.clip
        )
        gaps = old_logprobs - per_token["sampled_logprobs"]
        sums = {"clipped": is_clipped.sum(dtype=torch.float32), "sampler_gap": gaps.abs().sum()}
        if settings.is_off_policy:
            weights, sums["sampler_truncated"] = truncated_weights(gaps)
            losses = losses * weights
        if "ref_logprobs" in per_token:
            divergences = kl_estimate(logprobs, per_token["ref_logprobs"], token_log_ratios)
            losses = losses + settings.beta * divergences
            sums["kl"] = divergences.detach().sum()
        return {"policy_loss": (losses / per_token["length"] if settings.loss == "grpo" else losses).sum(), **sums}


def group_advantages(rewards: Tensor, kind: str) -> Tensor:
    """(prompts, group size) in and out. NaN is no reward: it is in no baseline, and its advantage is 0.

    `leave_one_out` is RLOO (Ahmadian et al. 2024, arXiv:2402.14740).
    """
    # The mean of equal numbers can be off by a rounding, which the division would magnify. That of zeros cannot.
    shifted = rewards - rewards.nan_to_num(nan=-torch.inf).amax(1, keepdim=True)
    centred = shifted - shifted.nanmean(1, keepdim=True)
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    if kind == "normalised":
        centred = centred / ((centred.square().nansum(1, keepdim=True) / others).sqrt() + 1e-4)
    elif kind == "leave_one_out":
        centred = centred * (others + 1) / others
    return centred.nan_to_num(nan=0.0)


def kl_estimate(logprobs: Tensor, reference: Tensor, log_ratios: Tensor) -> Tensor:
    """Schulman's k3 estimator, (tokens,), never negative. The ratio corrects for tokens that an older policy drew."""
    gap = reference - logprobs
    return (gap.exp() - gap - 1) * log_ratios.exp()


METHOD = Method(
    "Reinforce the better rewarded of a model's own replies to each prompt.",
    GrpoSettings,
    Grpo,
    takes="prompts",
    measures=REWARD_MEASURE,
)
