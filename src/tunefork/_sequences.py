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
    """One record. It has several sequences where the template rewrites earlier turns for a later reply."""

    row: int
    sequences: tuple[TokenSequence, ...]
