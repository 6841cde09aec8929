"""What a training method declares, what the loop asks of its objective, and what the loop offers in return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from tunefork._config import TrainSettings
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, OutputKind, ScoredGroups, Takes, TokenSequence

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from tunefork._core.heads import Head
    from tunefork._data import Dataset
    from tunefork._models.policy import Readout
    from tunefork._models.teacher import Teacher
    from tunefork._runs.intervals import Observation


@dataclass(frozen=True, eq=False)
class BatchItem:
    """Sequences that must be in one micro-batch, such as the two of a pair.

    A subclass adds what its method has found out about them, on the host.
    """

    sequences: Sequence[TokenSequence]

    @property
    def target_count(self) -> int:
        return sum(sequence.target_count for sequence in self.sequences)


S = TypeVar("S", bound=TrainSettings)
Item = TypeVar("Item", bound=BatchItem)


def sequences_of(items: Sequence[BatchItem]) -> list[TokenSequence]:
    return [sequence for item in items for sequence in item.sequences]


@dataclass(frozen=True)
class Batch(Generic[Item]):
    """The work of a whole step, the same on every rank. A rollout's batch serves `steps_per_batch` steps."""

    items: Sequence[Item]
    # What each sum is divided by: the whole step's tokens, sequences or pairs. A metric whose count is 0 is absent.
    counts: Mapping[str, float]
    # Sums that need no further forward pass, such as that of the rewards. One named `loss` is an evaluation's loss.
    precomputed: Mapping[str, float] = field(default_factory=dict)
    # Lines for the run's samples.jsonl, each with `prompt`, `completion` and any numbers.
    samples: Sequence[Mapping[str, Any]] = ()
    # For an evaluation, the `precomputed` sums record by record.
    observations: Sequence[Observation] = ()


class Forward(Protocol):
    def __call__(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, read: Readout | None = None
    ) -> Tensor:
        """`Policy.forward`, or DDP around it: the method's `head` at each target, sequence after sequence."""


class StepContext(Protocol):
    """The model while a step is prepared. The ranks share the work, and each gets the whole answer on its host.

    `_training/step_context.py` implements it.
    """

    def training_targets(self, sequences: Sequence[TokenSequence]) -> tuple[Sequence[TokenSequence], int]:
        """The sequences as SFT trains on them, and the number of their targets, to which CPT adds."""

    def forward_no_grad(self, items: Sequence[BatchItem], temperature: float = 1.0) -> list[Tensor]:
        """What `Forward` gives, for each of `sequences_of(items)`."""

    def reference_forward(self, items: Sequence[BatchItem], temperature: float = 1.0) -> list[Tensor]:
        """The same from the model that the run began with."""

    def fits_one_micro_batch(self, items: Sequence[BatchItem]) -> bool:
        """Whether a training pass over the items would be a single forward on a single rank."""

    def rollout(self, examples: Sequence[Example], step: int) -> ScoredGroups:
        """Each prompt's completions, and what the rewards make of them. With the seed, `step` decides the noise."""

    def spare_rollout(self, step: int, attempt: int) -> ScoredGroups:
        """The same for another batch of training prompts. `attempt` counts from 1."""


class Objective(ABC, Generic[S, Item]):
    """A training method. Over the terms in `loss_weights`, and all micro-batches of all ranks, the loop forms

        loss = sum(loss_weights[term] * loss_sums(...)[term] / batch.counts[term])

    Any other sum is a metric, which is divided by its count in the same way and logged.
    """

    loss_weights: Mapping[str, float]
    # Given to a method whose settings name one, before its first step.
    teacher: Teacher | None = None
    runs_users_code = False
    failure: str | None = None
    """What the user's loss has raised. The ranks finish their micro-batches, and the loop then saves and stops."""

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @property
    def needs_reference(self) -> bool:
        return False

    def take_data(self, head: Head | None, datasets: Sequence[Dataset]) -> None:
        """Before the first step: the model's head, and the run's data with any held-out data."""

    @abstractmethod
    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Item]:
        """Everything that needs the whole step in view. Runs without gradients."""

    def prepare_evaluation(self, examples: Sequence[Example], context: StepContext) -> Batch[Item]:
        """For some of the held-out records. A batch whose sums are all precomputed may have no items."""
        return self.prepare(examples, context, step=0)

    @abstractmethod
    def loss_sums(self, forward: Forward, items: Sequence[Item]) -> Mapping[str, Tensor]:
        """Over one micro-batch, a sum for each count that is not precomputed. Never a mean: only the loop divides."""

    def state(self) -> Mapping[str, Tensor]:
        """Host tensors for a checkpoint to keep."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` gave."""


# For a method whose evaluation samples completions and scores them.
REWARD_MEASURE = {"reward": {"reward", "reward_weights", "temperature", "max_new_tokens", "max_turns"}}


@dataclass(frozen=True)
class Method:
    """All that other packages know of a method. Its settings say whether it samples, name any teacher, and declare
    any `wanted_head`.
    """

    summary: str
    settings: type[TrainSettings]
    objective: type[Objective[Any, Any]]
    takes: Takes
    head: OutputKind = OutputKind.TOKENS
    # Whether a rollout may be an episode in which the functions of --tools run.
    runs_tools: bool = True
    # Whether an adapter that defines its own loss, as CPT does, can train by this method.
    allows_adapter_loss: bool = False
    # The held-out figures that can rank runs, best first, each with the settings that change its scale.
    measures: Mapping[str, set[str]] = field(default_factory=lambda: {"loss": {"loss"}})

    def takes_under(self, settings: TrainSettings) -> Takes:
        """A method that samples needs only the prompts."""
        return "prompts" if settings.new_tokens else self.takes


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies host values to the device without waiting for its queued work."""
    from tunefork import _devices  # Imports torch.

    return _devices.upload(values, device)
