"""GRPO: a completion is reinforced by how its reward compares with the others for the same prompt.

Shao et al. 2024, arXiv:2402.03300. What divides the loss can instead be DAPO's (Yu et al. 2025, arXiv:2503.14476) or
Dr. GRPO's (Liu et al. 2025, arXiv:2503.20783), and `--ratio sequence` is GSPO (Zheng et al. 2025, arXiv:2507.18071).
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tunefork._core.sequences import Example
from tunefork._objectives.base import Batch, Forward, StepContext, sequences_of
from tunefork._objectives.grpo.losses import group_advantages, kl_estimate
from tunefork._objectives.grpo.settings import GrpoSettings
from tunefork._objectives.rollout import (
    Episode,
    Rollout,
    RolloutObjective,
    clipped_surrogate,
    columns_on,
    make_episodes,
)


class Grpo(RolloutObjective[GrpoSettings]):
    weights: Mapping[str, float] = {"policy_loss": 1.0}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Episode]:
        settings = self.settings
        rollout = Rollout.generate(examples, context, step)
        groups = rollout.groups()
        advantages = group_advantages(rollout.rewards(), settings.advantage).flatten().tolist()
        self.note_signal(any(advantages))
        lengths = [sequence.target_count for sequence in sequences_of(groups)]
        divisors = {"grpo": len(groups), "dr_grpo": len(groups) * settings.max_new_tokens, "dapo": sum(lengths)}
        counts = {"policy_loss": divisors[settings.loss], "clipped": sum(lengths)}

        # Without a KL term, an advantage of 0 adds nothing to any sum. A step still needs one micro-batch.
        kept = [number for number, advantage in enumerate(advantages) if advantage or self.needs_reference] or [0]
        groups = [groups[number] for number in kept]
        columns = {
            "advantage": [torch.full([lengths[number]], advantages[number]) for number in kept],
            "length": [torch.full([lengths[number]], float(lengths[number])) for number in kept],
        }
        if settings.updates_per_rollout > 1:
            # Not the sampler's: its cache rounds in another way, and the first ratios would not be 1.
            columns["old"] = context.read(groups, settings.temperature)
        if self.needs_reference:
            columns["reference"] = context.read_reference(groups, settings.temperature)
            counts["kl"] = sum(lengths)
        episodes = make_episodes(groups, columns)
        return rollout.batch(episodes, counts, {})

    def sums(self, forward: Forward, groups: Sequence[Episode]) -> Mapping[str, Tensor]:
        settings = self.settings
        logprobs = forward(sequences_of(groups), settings.temperature)
        columns = columns_on(logprobs.device, groups)
        token_log_ratios = log_ratios = logprobs - columns.get("old", logprobs.detach())
        if settings.ratio == "sequence":
            lengths = [sequence.target_count for sequence in sequences_of(groups)]
            log_ratios = torch.cat([own.mean().expand_as(own) for own in log_ratios.split(lengths)])
        losses, is_clipped = clipped_surrogate(
            log_ratios, columns["advantage"], settings.clip, settings.clip_high or settings.clip
        )
        sums = {"clipped": is_clipped.sum(dtype=torch.float32)}
        if self.needs_reference:
            divergences = kl_estimate(logprobs, columns["reference"], token_log_ratios)
            losses = losses + settings.beta * divergences
            sums["kl"] = divergences.detach().sum()
        return {"policy_loss": (losses / columns["length"] if settings.loss == "grpo" else losses).sum(), **sums}
