"""Supervised fine-tuning: the negative log-likelihood of the targets, each with the same weight."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._objectives.base import Batch, Forward, Group, Objective, Scout, sequences_of
from tunefork._sequences import Example


class Sft(Objective[TrainSettings, Group]):
    weights: Mapping[str, float] = {"nll": 1.0}

    def prepare(self, examples: Sequence[Example], scout: Scout, step: int) -> Batch[Group]:
        sequences = [sequence for example in examples for sequence in example.sequences]
        return Batch([Group([each]) for each in sequences], {"nll": sum(each.target_count for each in sequences)})

    def sums(self, forward: Forward, groups: Sequence[Group]) -> Mapping[str, Tensor]:
        return {"nll": -forward(sequences_of(groups)).sum()}
