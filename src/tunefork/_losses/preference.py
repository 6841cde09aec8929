"""The losses of judged replies. Each gives one value for each pair, or for each reply in KTO.

A tensor over pairs has two columns: the chosen reply, then the rejected one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

# The odds of a reply whose probability rounds to 1 would be infinite.
_HIGHEST_LOGPROB = -1e-7


@dataclass(frozen=True)
class Pairs:
    logratios: Tensor
    """Each reply's log-probability, less the reference's where there is one."""
    lengths: Tensor
    beta: float
    smoothing: float = 0
    wanted_margin: float = 0

    @cached_property
    def rewards(self) -> Tensor:
        return self.beta * self.logratios

    @cached_property
    def margins(self) -> Tensor:
        return lead(self.rewards)

    @cached_property
    def per_token(self) -> Tensor:
        return self.logratios / self.lengths


def lead(values: Tensor) -> Tensor:
    """The chosen reply's value less the rejected one's."""
    chosen, rejected = values.unbind(1)
    return chosen - rejected


def bradley_terry(margins: Tensor, flipped: float = 0) -> Tensor:
    """Cross-entropy against a label that gives the weight `flipped` to the rejected reply."""
    # One logsigmoid serves both labels, since logsigmoid(-x) = logsigmoid(x) - x.
    return flipped * margins - logsigmoid(margins) if flipped else -logsigmoid(margins)


def off_center(scores: Tensor) -> Tensor:
    return scores.sum(1).square()


def kto(logratios: Tensor, signs: Tensor, kl: Tensor, beta: float) -> Tensor:
    """`signs` is 1 for a good reply and -1 for a bad one."""
    return torch.sigmoid(beta * signs * (kl - logratios))


def _sigmoid(pairs: Pairs) -> Tensor:
    return bradley_terry(pairs.margins)


def _hinge(pairs: Pairs) -> Tensor:
    return torch.relu(1 - pairs.margins)


def _ipo(pairs: Pairs) -> Tensor:
    return (lead(pairs.per_token) - 0.5 / pairs.beta).square()


def _robust(pairs: Pairs) -> Tensor:
    # The negative weight cancels, in expectation, the labels that are flipped.
    return bradley_terry(pairs.margins, flipped=-pairs.smoothing / (1 - 2 * pairs.smoothing))


def _bco_pair(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards.unbind(1)
    return bradley_terry(chosen) + bradley_terry(-rejected)


def _apo_zero(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.rewards.unbind(1)
    return torch.sigmoid(-chosen) + torch.sigmoid(rejected)


def _apo_down(pairs: Pairs) -> Tensor:
    return torch.sigmoid(pairs.rewards[:, 0]) + torch.sigmoid(-pairs.margins)


def _orpo(pairs: Pairs) -> Tensor:
    logprobs = pairs.per_token.clamp(max=_HIGHEST_LOGPROB)
    log_odds = logprobs - torch.log(-torch.expm1(logprobs))
    return pairs.beta * bradley_terry(lead(log_odds))


def _cpo(pairs: Pairs) -> Tensor:
    return bradley_terry(pairs.margins, pairs.smoothing)


def _simpo(pairs: Pairs) -> Tensor:
    return bradley_terry(pairs.beta * lead(pairs.per_token) - pairs.wanted_margin, pairs.smoothing)


# ORPO and CPO each add a likelihood term to these, which is a mean over tokens and not over pairs.
PAIR_LOSSES: Mapping[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": _sigmoid,
    "hinge": _hinge,
    "ipo": _ipo,
    "robust": _robust,
    "bco_pair": _bco_pair,
    "apo_zero": _apo_zero,
    "apo_down": _apo_down,
    "orpo": _orpo,
    "cpo": _cpo,
    "simpo": _simpo,
}
