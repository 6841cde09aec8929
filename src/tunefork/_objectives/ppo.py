"""PPO: a token is reinforced by how what followed it compares with a value head's estimate.

Schulman et al. 2017, arXiv:1707.06347, with the KL penalty in the reward as in Ziegler et al. 2019, arXiv:1909.08593.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, OutputKind
from tunefork._generation.settings import RolloutSettings, ServerSettings
from tunefork._objectives.base import REWARD_MEASURE, Batch, Forward, Method, StepContext, sequences_of
from tunefork._objectives.rollout import (
    Episode,
    Rollout,
    RolloutObjective,
    clipped_surrogate,
    make_episodes,
    per_token_on,
    truncated_weights,
)

if TYPE_CHECKING:
    from torch import Tensor


class PpoSettings(ServerSettings, RolloutSettings):
    """PPO"""

    default_lrs: ClassVar[tuple[float, float]] = 3e-5, 3e-6

    group_size: int = Field(1, ge=1)
    """Completions for each prompt."""
    updates_per_rollout: int = Field(4, ge=1)
    """Steps that learn from the same completions."""
    beta: float = Field(0.05, ge=0)
    """Each token's reward loses this times its log-ratio to the starting model. With 0, that model is never run."""
    value_clip: float = Field(0.2, gt=0)
    """A value is not pushed further than this from what it was at sampling."""
    value_weight: float = Field(0.1, gt=0)
    """Weight of the value loss beside the policy loss."""
    gamma: float = Field(1, gt=0, le=1)
    """A reward is discounted by this for each token before it."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """With 0 an advantage trusts the next value; with 1, only the rewards that followed."""


class Ppo(RolloutObjective[PpoSettings]):
    def __init__(self, settings: PpoSettings) -> None:
        super().__init__(settings)
        self.loss_weights = {"policy_loss": 1.0, "value_loss": settings.value_weight}

    @property
    def needs_reference(self) -> bool:
        return self.settings.beta > 0

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Episode]:
        settings = self.settings
        rollout = Rollout.generate(examples, context, step)
        scores = rollout.rewards().flatten()
        if settings.mask_cut_off:
            scores[torch.tensor(rollout.cut_off())] = torch.nan
        # A completion without a reward has no return to learn from, so it is left out. A step still needs one
        # micro-batch: where none has a reward, the first stays, with a weight of 0.
        scored = (~scores.isnan()).nonzero()[:, 0].tolist()
        self.note_signal(len(scored) == 1 or len(scores[scored].unique()) > 1)
        kept, everything = scored or [0], rollout.items()
        items = [everything[number] for number in kept]

        readings = context.forward_no_grad(items, settings.temperature)
        logprobs, values = [each[:, 0] for each in readings], [each[:, 1] for each in readings]
        rewards = [torch.zeros(len(each)) for each in readings]
        sampled = rollout.sampled_logprobs()
        gaps = torch.cat(logprobs) - torch.cat([sampled[each] for each in kept])
        known, importance = {"sampler_gap": float(gaps.abs().sum())}, torch.ones_like(gaps)
        if settings.is_off_policy:
            importance, truncated = truncated_weights(gaps)
            known["sampler_truncated"] = float(truncated)
        if self.needs_reference:
            references = context.reference_forward(items, settings.temperature)
            divergences = [own - reference[:, 0] for own, reference in zip(logprobs, references, strict=True)]
            rewards = [-settings.beta * each for each in divergences]
            known["kl"] = float(torch.cat(divergences).sum())
        for own, score in zip(rewards, scores[kept].nan_to_num(), strict=True):
            own[-1] += score

        advantages = token_advantages(rewards, values, settings.gamma, settings.gae_lambda)
        per_token = {
            "old_logprobs": logprobs,
            "old_value": values,
            "advantage": whiten(advantages),
            "return": [advantage + value for advantage, value in zip(advantages, values, strict=True)],
            "weight": [torch.full_like(each, bool(scored)) for each in values],
            "importance": importance.split([len(each) for each in values]),
        }
        episodes = make_episodes(items, per_token)
        return rollout.batch(
            episodes, dict.fromkeys([*self.loss_weights, "clipped", *known], sum(map(len, values))), known
        )

    def loss_sums(self, forward: Forward, items: Sequence[Episode]) -> Mapping[str, Tensor]:
        settings = self.settings
        logprobs, values = forward(sequences_of(items), settings.temperature).unbind(1)
        per_token = per_token_on(logprobs.device, items)
        policy_losses, is_clipped = clipped_surrogate(
            logprobs - per_token["old_logprobs"], per_token["advantage"], settings.clip, settings.clip
        )
        policy_losses = policy_losses * per_token["importance"]
        value_losses = clipped_value_loss(values, per_token["old_value"], per_token["return"], settings.value_clip)
        sums = (torch.stack([policy_losses, value_losses, is_clipped.float()]) * per_token["weight"]).sum(1)
        return dict(zip(("policy_loss", "value_loss", "clipped"), sums, strict=True))


def token_advantages(rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, decay: float) -> list[Tensor]:
    """GAE (Schulman et al. 2015, arXiv:1506.02438) for each completion. The state after a last token is worth 0."""
    # Padding has no reward and no value, so nothing flows back from it.
    worth = torch.nn.utils.rnn.pad_sequence(list(values))
    advantages = torch.nn.utils.rnn.pad_sequence(list(rewards)) - worth
    advantages[:-1] += gamma * worth[1:]
    for position in reversed(range(len(advantages) - 1)):
        advantages[position] += gamma * decay * advantages[position + 1]
    return [advantages[: len(each), number] for number, each in enumerate(values)]


def whiten(advantages: Sequence[Tensor]) -> list[Tensor]:
    """To mean 0 and variance 1 over all of them together."""
    variance, mean = torch.var_mean(torch.cat(list(advantages)), correction=0)
    return [(each - mean) * (variance + 1e-8).rsqrt() for each in advantages]


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


METHOD = Method(
    "Reinforce a model's own replies against a value head.",
    PpoSettings,
    Ppo,
    takes="prompts",
    head=OutputKind.TOKENS_AND_VALUES,
    runs_tools=False,
    measures=REWARD_MEASURE,
)
