"""Supervised fine-tuning: the negative log-likelihood of the targets, each with the same weight."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._core.sequences import Example
from tunefork._objectives.base import Batch, Forward, Group, Objective, StepContext, sequences_of


class Sft(Objective[TrainSettings, Group]):
    weights: Mapping[str, float] = {"nll": 1.0}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Group]:
        sequences, targets = context.training_targets([each for example in examples for each in example.sequences])
        return Batch([Group([each]) for each in sequences], {"nll": targets})

    def prepare_evaluation(self, examples: Sequence[Example], context: StepContext) -> Batch[Group]:
        sequences = [each for example in examples for each in example.sequences]
        return Batch([Group([each]) for each in sequences], {"nll": sum(each.target_count for each in sequences)})

    def sums(self, forward: Forward, groups: Sequence[Group]) -> Mapping[str, Tensor]:
        return {"nll": -forward(sequences_of(groups)).sum()}
