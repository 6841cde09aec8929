"""The `StepContext` of a real run: what an objective may ask of the model while it prepares a step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tunefork._core.sequences import Example, ScoredGroups, TokenSequence
from tunefork._models.reference import Reference
from tunefork._objectives.base import BatchItem, sequences_of
from tunefork._training.metrics import Purpose
from tunefork._training.micro_batching import MicroBatch, MicroBatchRunner
from tunefork._training.rollouts import Rollouts, TrainingRollouts


@dataclass(frozen=True)
class PolicyStepContext:
    runner: MicroBatchRunner
    reference: Reference | None = None
    rollouts: Rollouts | None = None

    def training_targets(self, sequences: Sequence[TokenSequence]) -> tuple[Sequence[TokenSequence], int]:
        return self.runner.policy.training_targets(sequences)

    def forward_no_grad(self, items: Sequence[BatchItem], temperature: float = 1.0) -> list[Tensor]:
        with self.runner.meter.phase("reading"):
            return self._forward(items, temperature)

    def reference_forward(self, items: Sequence[BatchItem], temperature: float = 1.0) -> list[Tensor]:
        assert self.reference is not None, "the objective did not say that it needs a reference"
        with self.runner.meter.phase("reference"), self.reference.in_place():
            return self._forward(items, temperature)

    def fits_one_micro_batch(self, items: Sequence[BatchItem]) -> bool:
        first, *others = self.runner.budget.cut(items)
        return len(first) == 1 and not others

    def rollout(self, examples: Sequence[Example], step: int) -> ScoredGroups:
        assert self.rollouts is not None
        return self.rollouts.take(examples, step)

    def spare_rollout(self, step: int, attempt: int) -> ScoredGroups:
        assert isinstance(self.rollouts, TrainingRollouts)
        return self.rollouts.spare(step, attempt)

    def _forward(self, items: Sequence[BatchItem], temperature: float) -> list[Tensor]:
        if not items:
            return []
        for attempt in self.runner.attempts(items, Purpose.NO_GRAD):
            with attempt as micro_batches:
                own = self._forward_own(micro_batches, temperature)
        # Sequences are told apart by identity, which another process does not share.
        sequences = sequences_of(items)
        number_of = {sequence: number for number, sequence in enumerate(sequences)}
        by_rank = self.runner.parallel.ranks.all_gather_object({number_of[each]: part for each, part in own.items()})
        found = {number: values for share in by_rank for number, values in share.items()}
        return [torch.from_numpy(found[number_of[sequence]]) for sequence in sequences]

    def _forward_own(
        self, micro_batches: Iterable[MicroBatch[BatchItem]], temperature: float
    ) -> dict[TokenSequence, np.ndarray]:
        forward = self.runner.parallel.forward
        results = [(each, forward(sequences_of(each.items), temperature)) for each in micro_batches]
        own = [sequence for each, _ in results if each.is_counted for sequence in sequences_of(each.items)]
        # The fillers come last, so what they gave is past the last split.
        values = torch.cat([result for _, result in results]).cpu().numpy()
        parts = np.split(values, np.cumsum([sequence.target_count for sequence in own], dtype=int))
        return dict(zip(own, parts, strict=False))
