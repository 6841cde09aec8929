"""The losses of GRPO and PPO. Each takes and gives one number a token."""

import torch
from torch import Tensor


def clipped_surrogate(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """The loss, and where clipping has taken its gradient away."""
    ratios = log_ratios.exp()
    free, clipped = ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(free, clipped), clipped < free


def kl_estimate(logprobs: Tensor, reference: Tensor, log_ratios: Tensor) -> Tensor:
    """Never negative. The ratio makes up for tokens that an older policy drew, in the gradient too."""
    gap = reference - logprobs
    return (gap.exp() - gap - 1) * log_ratios.exp()


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2
