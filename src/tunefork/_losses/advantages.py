"""How much better than expected a completion, or a token of one, turned out."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def group_advantages(rewards: Tensor, kind: str) -> Tensor:
    """`rewards` has a row for each prompt. NaN is no reward: it is in no baseline, and its advantage is 0."""
    # The mean of equal numbers can be off by a rounding, which the division would magnify. That of zeros cannot.
    shifted = rewards - rewards.nan_to_num(nan=-torch.inf).amax(1, keepdim=True)
    centred = shifted - shifted.nanmean(1, keepdim=True)
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    if kind == "normalised":
        centred = centred / ((centred.square().nansum(1, keepdim=True) / others).sqrt() + 1e-4)
    elif kind == "leave_one_out":
        centred = centred * (others + 1) / others
    return centred.nan_to_num(nan=0.0)


def token_advantages(rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, decay: float) -> list[Tensor]:
    """Generalised advantage estimates for each completion. The state after a last token is worth 0."""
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
