"""The sides of a judged record. A side is one reply, whose sequences' log-probabilities add up."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._devices import upload
from tunefork._losses.preference import lead
from tunefork._sequences import Example, TokenSequence

Side = Sequence[TokenSequence]


def side_of(example: Example, is_good: bool) -> Side:
    """Empty where an unpaired record has the other label."""
    return [each for each, label in zip(example.sequences, example.labels, strict=True) if label == is_good]


def target_count(side: Side) -> int:
    return sum(sequence.target_count for sequence in side)


def sum_by_owner(values: Tensor, owners: NDArray[np.integer], count: int) -> Tensor:
    """For each owner from 0 to `count` - 1, the sum of its values.

    A masked sum: `index_add` adds in no fixed order on a GPU, a matrix product may be rounded to TF32, and the
    differences of a running sum lose digits.
    """
    rows = torch.arange(count, device=values.device)[:, None]
    is_own = upload(owners, values.device) == rows
    return torch.where(is_own, values, 0).sum(1)


# A margin this small is rounding, as between a model and its own reference, and counts as half right.
_TIE = 1e-4
RANKING_FIGURES = ("accuracy", "margin", "chosen_reward", "rejected_reward")


def ranking_sums(rewards: Tensor) -> dict[str, Tensor]:
    """The sums of `RANKING_FIGURES`, from a row of the chosen and the rejected reward for each pair."""
    rewards = rewards.detach()
    margins = lead(rewards)
    is_right = torch.where(margins.abs() < _TIE, 0.5, (margins > 0).float())
    totals = torch.stack([is_right, margins, *rewards.unbind(1)]).sum(1)
    return dict(zip(RANKING_FIGURES, totals.unbind(), strict=True))
