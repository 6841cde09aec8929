"""Supervised fine-tuning: a loss for each target, by default its negative log-likelihood."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tunefork._config import TrainSettings
from tunefork._config.functions import describe_failure, open_function
from tunefork._core.sequences import Example
from tunefork._objectives.base import Batch, BatchItem, Forward, Objective, StepContext, sequences_of

_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "nll": Tensor.neg,
    # Dynamic fine-tuning (Wu et al. 2025, arXiv:2508.05629).
    "dft": lambda logprobs: -logprobs.detach().exp() * logprobs,
}


class Sft(Objective[TrainSettings, BatchItem]):
    loss_weights: Mapping[str, float] = {"nll": 1.0}

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self._name = getattr(settings, "loss", "nll")
        self.runs_users_code = self._name not in _LOSSES
        self._loss = _LOSSES.get(self._name) or open_function(self._name, "loss")

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[BatchItem]:
        sequences, targets = context.training_targets([each for example in examples for each in example.sequences])
        return Batch([BatchItem([each]) for each in sequences], {"nll": targets})

    def prepare_evaluation(self, examples: Sequence[Example], context: StepContext) -> Batch[BatchItem]:
        sequences = [each for example in examples for each in example.sequences]
        return Batch([BatchItem([each]) for each in sequences], {"nll": sum(each.target_count for each in sequences)})

    def loss_sums(self, forward: Forward, items: Sequence[BatchItem]) -> Mapping[str, Tensor]:
        logprobs = forward(sequences_of(items))
        return {"nll": (self._guarded(logprobs) if self.runs_users_code else self._loss(logprobs)).sum()}

    def _guarded(self, logprobs: Tensor) -> Tensor:
        try:
            # Its backward pass is made here too, where a failure can still be caught.
            given = logprobs.detach().requires_grad_(logprobs.requires_grad)
            losses = self._loss(given.clone())
            if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
                found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise TypeError(f"it must give one value for each of {len(logprobs)} tokens, and gave {found}")
            if logprobs.requires_grad and not losses.requires_grad:
                raise TypeError("what it gives has no gradient")
            gradient = torch.autograd.grad(losses.sum(), given)[0] if logprobs.requires_grad else 0
        except Exception as error:  # noqa: BLE001 (a user's code may raise anything)
            self.failure = self.failure or describe_failure("loss", self._name, error)
            return logprobs * 0
        return losses.detach() + gradient * (logprobs - logprobs.detach())
