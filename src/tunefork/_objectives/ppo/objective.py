"""PPO: a token is reinforced by how what followed it compares with a value head's estimate.

Schulman et al. 2017, arXiv:1707.06347, with the KL penalty in the reward as in Ziegler et al. 2019, arXiv:1909.08593.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tunefork._core.sequences import Example
from tunefork._models.policy import Head
from tunefork._objectives.base import Batch, Forward, StepContext, sequences_of
from tunefork._objectives.ppo.losses import clipped_value_loss, token_advantages, whiten
from tunefork._objectives.ppo.settings import PpoSettings
from tunefork._objectives.rollout import (
    Episode,
    Rollout,
    RolloutObjective,
    clipped_surrogate,
    columns_on,
    make_episodes,
)


class Ppo(RolloutObjective[PpoSettings]):
    head = Head.TOKENS_AND_VALUES

    def __init__(self, settings: PpoSettings) -> None:
        super().__init__(settings)
        self.weights = {"policy_loss": 1.0, "value_loss": settings.value_weight}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Episode]:
        settings = self.settings
        rollout = Rollout.generate(examples, context, step)
        scores = rollout.rewards().flatten()
        # A completion without a reward has no return to learn from, so it is left out. A step still needs one
        # micro-batch: where none has a reward, the first stays, with a weight of 0.
        scored = (~scores.isnan()).nonzero()[:, 0].tolist()
        self.note_signal(len(scored) == 1 or len(scores[scored].unique()) > 1)
        kept, everything = scored or [0], rollout.groups()
        groups = [everything[number] for number in kept]

        readings = context.read(groups, settings.temperature)
        logprobs, values = [each[:, 0] for each in readings], [each[:, 1] for each in readings]
        rewards = [torch.zeros(len(each)) for each in readings]
        known = {}
        if self.needs_reference:
            references = context.read_reference(groups, settings.temperature)
            divergences = [own - reference[:, 0] for own, reference in zip(logprobs, references, strict=True)]
            rewards = [-settings.beta * each for each in divergences]
            known["kl"] = float(torch.cat(divergences).sum())
        for own, score in zip(rewards, scores[kept].nan_to_num(), strict=True):
            own[-1] += score

        advantages = token_advantages(rewards, values, settings.gamma, settings.gae_lambda)
        columns = {
            "old": logprobs,
            "old_value": values,
            "advantage": whiten(advantages),
            "return": [advantage + value for advantage, value in zip(advantages, values, strict=True)],
            "weight": [torch.full_like(each, bool(scored)) for each in values],
        }
        episodes = make_episodes(groups, columns)
        return rollout.batch(episodes, dict.fromkeys([*self.weights, "clipped", *known], sum(map(len, values))), known)

    def sums(self, forward: Forward, groups: Sequence[Episode]) -> Mapping[str, Tensor]:
        settings = self.settings
        logprobs, values = forward(sequences_of(groups), settings.temperature).unbind(1)
        columns = columns_on(logprobs.device, groups)
        policy_losses, is_clipped = clipped_surrogate(
            logprobs - columns["old"], columns["advantage"], settings.clip, settings.clip
        )
        value_losses = clipped_value_loss(values, columns["old_value"], columns["return"], settings.value_clip)
        sums = (torch.stack([policy_losses, value_losses, is_clipped.float()]) * columns["weight"]).sum(1)
        return dict(zip(("policy_loss", "value_loss", "clipped"), sums, strict=True))
