"""Distillation: at each target, the student learns the teacher's whole distribution.

On the student's own samples it is GKD (Agarwal et al. 2024, arXiv:2306.13649). No gradient goes through the sampling.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tunefork._core.sequences import Example
from tunefork._kernels.divergences import Divergence
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext, sequences_of
from tunefork._objectives.distill.settings import DistillSettings
from tunefork._objectives.rollout import Episode, Rollout, make_episodes, per_token_on, truncated_weights


class Distillation(Objective[DistillSettings, Episode]):
    loss_weights: Mapping[str, float] = {"distillation": 1.0}

    def __init__(self, settings: DistillSettings) -> None:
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
        others = ("sampler_gap", "sampler_truncated") if self.settings.sampler else ("sampler_gap",)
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
        if self.settings.sampler:
            # The divergence is exact at each position, so only the tokens before it were drawn from the wrong engine.
            earlier = torch.cat([own.cumsum(0) - own for own in gaps.split([each.target_count for each in items])])
            weights, sums["sampler_truncated"] = truncated_weights(earlier)
            losses = losses * weights
        return {"distillation": losses.sum(), **sums}
