"""The losses on pairs. Each gives (pairs,) from tensors of (pairs, 2): the chosen reply, then the rejected one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tunefork._core.lazy import torch
from tunefork._objectives.preference import bradley_terry, lead

if TYPE_CHECKING:
    from torch import Tensor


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


def _sigmoid(pairs: Pairs) -> Tensor:
    """DPO (Rafailov et al. 2023, arXiv:2305.18290)."""
    return bradley_terry(pairs.margins)


def _hinge(pairs: Pairs) -> Tensor:
    """SLiC-HF (Zhao et al. 2023, arXiv:2305.10425), on the implicit rewards."""
    return torch.relu(1 - pairs.margins)


def _ipo(pairs: Pairs) -> Tensor:
    """IPO (Azar et al. 2023, arXiv:2310.12036), with log-ratios for each token, as TRL has it."""
    return (lead(pairs.per_token) - 0.5 / pairs.beta).square()


def _robust(pairs: Pairs) -> Tensor:
    """Robust DPO (Chowdhury et al. 2024, arXiv:2403.00409)."""
    # The negative weight cancels, in expectation, the labels that are flipped.
    return bradley_terry(pairs.margins, flipped=-pairs.smoothing / (1 - 2 * pairs.smoothing))


def _bco_pair(pairs: Pairs) -> Tensor:
    """BCO (Jung et al. 2024, arXiv:2404.04656), on pairs."""
    chosen, rejected = pairs.rewards.unbind(1)
    return bradley_terry(chosen) + bradley_terry(-rejected)


def _apo_zero(pairs: Pairs) -> Tensor:
    """APO (D'Oosterlinck et al. 2024, arXiv:2408.06266): the chosen reply rises and the rejected one falls."""
    chosen, rejected = pairs.rewards.unbind(1)
    return torch.sigmoid(-chosen) + torch.sigmoid(rejected)


def _apo_down(pairs: Pairs) -> Tensor:
    """APO, for a model that is already better than the chosen replies: both fall, the rejected one further."""
    return torch.sigmoid(pairs.rewards[:, 0]) + torch.sigmoid(-pairs.margins)


def _orpo(pairs: Pairs) -> Tensor:
    """ORPO (Hong et al. 2024, arXiv:2403.07691)."""
    logprobs = pairs.per_token.clamp(max=_HIGHEST_LOGPROB)
    log_odds = logprobs - torch.log(-torch.expm1(logprobs))
    return pairs.beta * bradley_terry(lead(log_odds))


def _cpo(pairs: Pairs) -> Tensor:
    """CPO (Xu et al. 2024, arXiv:2401.08417)."""
    return bradley_terry(pairs.margins, pairs.smoothing)


def _simpo(pairs: Pairs) -> Tensor:
    """SimPO (Meng et al. 2024, arXiv:2405.14734)."""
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
