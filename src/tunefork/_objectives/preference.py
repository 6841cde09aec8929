"""What DPO, KTO and reward modelling share: a record's sides, the reference's cache and the ranking metrics.

A side is one reply, whose sequences' log-probabilities add up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, TokenSequence
from tunefork._objectives.base import BatchItem, Item, Objective, S, StepContext, upload

if TYPE_CHECKING:
    from torch import Tensor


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
RANKING_METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


def ranking_sums(rewards: Tensor) -> dict[str, Tensor]:
    """The sums of `RANKING_METRICS`, from a row of the chosen and the rejected reward for each pair."""
    rewards = rewards.detach()
    margins = lead(rewards)
    is_right = torch.where(margins.abs() < _TIE, 0.5, (margins > 0).float())
    totals = torch.stack([is_right, margins, *rewards.unbind(1)]).sum(1)
    return dict(zip(RANKING_METRICS, totals.unbind(), strict=True))


class CachedReferenceObjective(Objective[S, Item]):
    """The reference reads each sequence once.

    Checkpoints keep what it gave: read again beside other sequences, a sum could differ in its last bits.
    """

    def __init__(self, settings: S) -> None:
        super().__init__(settings)
        self._logprobs: dict[int, float] = {}

    @property
    def needs_reference(self) -> bool:
        return True

    def reference_logprobs(self, items: Sequence[BatchItem], context: StepContext) -> list[list[float]]:
        """For each sequence of each item, the sum over its targets."""
        digests = [[_digest(sequence) for sequence in item.sequences] for item in items]
        asked: dict[int, None] = {}
        unread = []
        for item, own in zip(items, digests, strict=True):
            named = zip(own, item.sequences, strict=True)
            # What is new in an item stays together, to share its prompt.
            if new := {key: each for key, each in named if key not in self._logprobs and key not in asked}:
                asked |= dict.fromkeys(new)
                unread.append(BatchItem(list(new.values())))
        if unread:
            sums = [float(logprobs.sum()) for logprobs in context.reference_forward(unread)]
            self._logprobs.update(zip(asked, sums, strict=True))
        return [[self._logprobs[key] for key in own] for own in digests]

    def state(self) -> Mapping[str, Tensor]:
        return {
            "reference_digests": torch.tensor(list(self._logprobs), dtype=torch.int64),
            "reference_logprobs": torch.tensor(list(self._logprobs.values()), dtype=torch.float32),
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        digests, logprobs = state["reference_digests"].tolist(), state["reference_logprobs"].tolist()
        self._logprobs = dict(zip(digests, logprobs, strict=True))


def _digest(sequence: TokenSequence) -> int:
    digest = blake2b(sequence.ids.tobytes() + sequence.trained.tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def lead(values: Tensor) -> Tensor:
    """The chosen reply's value less the rejected one's."""
    chosen, rejected = values.unbind(1)
    return chosen - rejected


def bradley_terry(margins: Tensor, flipped: float = 0) -> Tensor:
    """Cross-entropy against a label that gives the weight `flipped` to the rejected reply."""
    # One logsigmoid serves both labels, since logsigmoid(-x) = logsigmoid(x) - x.
    return (
        flipped * margins - torch.nn.functional.logsigmoid(margins)
        if flipped
        else -torch.nn.functional.logsigmoid(margins)
    )
