"""Tokenised records: what the data layer hands to training."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """Tokens as the model sees them. `trained[t]` marks token `t` as a target, so `trained[0]` is never set."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(self.trained.sum())


@dataclass(frozen=True, eq=False)
class Example:
    """One record, or one window of a long text.

    It has several sequences where it is a pair, or where the template rewrites earlier turns for a later reply.
    """

    row: int
    sequences: tuple[TokenSequence, ...]
    labels: tuple[bool, ...] = ()
    """For each sequence, whether it is chosen or good. Empty where the data does not judge its replies."""
