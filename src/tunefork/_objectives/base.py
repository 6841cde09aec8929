"""What the loop asks of a training method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from tunefork._sequences import Example, TokenSequence

# The policy, or whatever wraps it: sequences in, their targets' log-probabilities out.
Forward = Callable[[Sequence[TokenSequence]], Tensor]
# Sequences that must be in one micro-batch, such as the two of a pair.
Group = Sequence[TokenSequence]


@dataclass(frozen=True)
class Batch:
    """The work of one whole step."""

    groups: Sequence[Group]
    # What each term's sum is divided by: the whole step's tokens, sequences or pairs.
    counts: Mapping[str, int]


class Objective(Protocol):
    # The loss is the weighted sum of the terms' means.
    weights: Mapping[str, float]

    def prepare(self, examples: Sequence[Example]) -> Batch:
        """Everything that needs the whole step in view. Runs without gradients."""

    def sums(self, forward: Forward, groups: Sequence[Group]) -> Mapping[str, Tensor]:
        """Each term's sum over one micro-batch. Never a mean: only the loop divides."""
