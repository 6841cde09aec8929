"""Supervised fine-tuning: a loss for each target, by default its negative log-likelihood."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import model_validator

from tunefork._config import TrainSettings
from tunefork._config.functions import describe_failure, open_function
from tunefork._config.rewards import function_or
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, Objective, StepContext, sequences_of

if TYPE_CHECKING:
    from torch import Tensor


class SftSettings(TrainSettings):
    """SFT"""

    loss: Annotated[str, function_or("nll", "dft")] = "nll"
    """nll; dft, which weighs each token by its probability; or FILE.py:FUNCTION, from log-probabilities to losses."""

    @model_validator(mode="after")
    def _adapter_leaves_the_loss_open(self) -> Self:
        if self.loss != "nll" and self.adapter == "cpt":
            raise ValueError("--adapter cpt brings its own loss: leave out --loss")
        return self


_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "nll": lambda logprobs: -logprobs,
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
            if not isinstance(losses, torch.Tensor) or losses.shape != logprobs.shape:
                found = f"the shape {list(losses.shape)}" if torch.is_tensor(losses) else type(losses).__name__
                raise TypeError(f"it must give one value for each of {len(logprobs)} tokens, and gave {found}")
            if logprobs.requires_grad and not losses.requires_grad:
                raise TypeError("what it gives has no gradient")
            gradient = torch.autograd.grad(losses.sum(), given)[0] if logprobs.requires_grad else 0
        except Exception as error:  # noqa: BLE001 (a user's code may raise anything)
            self.failure = self.failure or describe_failure("loss", self._name, error)
            return logprobs * 0
        return losses.detach() + gradient * (logprobs - logprobs.detach())


METHOD = Method("Fine-tune a model on example replies.", SftSettings, Sft, takes="replies", allows_adapter_loss=True)
