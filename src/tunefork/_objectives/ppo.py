"""PPO: a token is reinforced by how what followed it compares with a value head's forecast."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tunefork._losses.advantages import token_advantages, whiten
from tunefork._losses.policy_gradient import clipped_surrogate, clipped_value_loss
from tunefork._methods.reinforcement import PpoSettings
from tunefork._models.policy import Head
from tunefork._objectives.base import Batch, Forward, Scout, sequences_of
from tunefork._objectives.rollout import Episode, Rollout, RolloutObjective, columns_on
from tunefork._sequences import Example


class Ppo(RolloutObjective[PpoSettings]):
    head = Head.TOKENS_AND_VALUES

    def __init__(self, settings: PpoSettings) -> None:
        super().__init__(settings)
        self.weights = {"policy_loss": 1.0, "value_loss": settings.value_weight}

    @property
    def needs_reference(self) -> bool:
        return self.settings.beta > 0

    def prepare(self, examples: Sequence[Example], scout: Scout, step: int) -> Batch[Episode]:
        settings = self.settings
        rollout = Rollout.draw(examples, scout, step)
        scores = rollout.rewards().flatten()
        # A completion without a reward has no return to learn from, so it is left out. A step still needs one pass:
        # where none has a reward, the first stays, with a weight of 0.
        judged = (~scores.isnan()).nonzero()[:, 0].tolist()
        self.note_signal(len(judged) == 1 or len(scores[judged].unique()) > 1)
        kept, everything = judged or [0], rollout.groups()
        groups = [everything[number] for number in kept]

        readings = scout.read(groups, settings.temperature)
        logprobs, values = [each[:, 0] for each in readings], [each[:, 1] for each in readings]
        rewards = [torch.zeros(len(each)) for each in readings]
        known = {}
        if self.needs_reference:
            references = scout.read_reference(groups, settings.temperature)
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
            "weight": [torch.full_like(each, bool(judged)) for each in values],
        }
        episodes = [
            Episode(group.sequences, {name: column[number] for name, column in columns.items()})
            for number, group in enumerate(groups)
        ]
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
