"""Supervised fine-tuning: the negative log-likelihood of the targets, each with the same weight."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._core.sequences import Example
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext, sequences_of


class Sft(Objective[TrainSettings, BatchItem]):
    loss_weights: Mapping[str, float] = {"nll": 1.0}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[BatchItem]:
        sequences, targets = context.training_targets([each for example in examples for each in example.sequences])
        return Batch([BatchItem([each]) for each in sequences], {"nll": targets})

    def prepare_evaluation(self, examples: Sequence[Example], context: StepContext) -> Batch[BatchItem]:
        sequences = [each for example in examples for each in example.sequences]
        return Batch([BatchItem([each]) for each in sequences], {"nll": sum(each.target_count for each in sequences)})

    def loss_sums(self, forward: Forward, items: Sequence[BatchItem]) -> Mapping[str, Tensor]:
        return {"nll": -forward(sequences_of(items)).sum()}
