"""GRPO's advantages and KL term. The clipped surrogate, which it shares with PPO, is in `rollout.py`."""

import torch
from torch import Tensor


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
