"""Supervised fine-tuning: the negative log-likelihood of the targets, each with the same weight."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._objectives.base import Batch, Forward, Group
from tunefork._sequences import Example


class Sft:
    weights: Mapping[str, float] = {"nll": 1.0}

    def prepare(self, examples: Sequence[Example]) -> Batch:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return Batch([[sequence] for sequence in sequences], {"nll": sum(each.target_count for each in sequences)})

    def sums(self, forward: Forward, groups: Sequence[Group]) -> Mapping[str, Tensor]:
        return {"nll": -forward([sequence for group in groups for sequence in group]).sum()}
