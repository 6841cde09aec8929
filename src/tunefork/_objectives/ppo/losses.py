"""PPO's advantages and value loss. The clipped surrogate, which it shares with GRPO, is in `rollout.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def token_advantages(rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, decay: float) -> list[Tensor]:
    """GAE (Schulman et al. 2015, arXiv:1506.02438) for each completion. The state after a last token is worth 0."""
    # Padding has no reward and no value, so nothing flows back from it.
    worth = pad_sequence(list(values))
    advantages = pad_sequence(list(rewards)) - worth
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
