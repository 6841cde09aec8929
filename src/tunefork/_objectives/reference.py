"""Objectives that ask the reference about the same sequences in every epoch and evaluation."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b

import torch
from torch import Tensor

from tunefork._objectives.base import G, Group, Objective, S, Scout
from tunefork._sequences import TokenSequence


class RemembersReference(Objective[S, G]):
    """The reference reads each sequence once.

    Checkpoints keep what it gave: read again beside other sequences, a sum could differ in its last bits.
    """

    def __init__(self, settings: S) -> None:
        super().__init__(settings)
        self._logprobs: dict[int, float] = {}

    @property
    def needs_reference(self) -> bool:
        return True

    def reference_logprobs(self, groups: Sequence[Group], scout: Scout) -> list[list[float]]:
        """For each sequence of each group, the sum over its targets."""
        digests = [[_digest(sequence) for sequence in group.sequences] for group in groups]
        asked: dict[int, None] = {}
        unread = []
        for group, own in zip(groups, digests, strict=True):
            named = zip(own, group.sequences, strict=True)
            # What is new in a group stays together, to share its prompt.
            if new := {key: each for key, each in named if key not in self._logprobs and key not in asked}:
                asked |= dict.fromkeys(new)
                unread.append(Group(list(new.values())))
        if unread:
            sums = [float(logprobs.sum()) for logprobs in scout.read_reference(unread)]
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
