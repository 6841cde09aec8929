"""A classifier: one label, several labels or a number, by the losses of transformers' sequence classifiers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tunefork._core.heads import Head
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, OutputKind
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, Objective, StepContext, sequences_of, upload
from tunefork._objectives.head_settings import HeadSettings, Problem, WantedHead

if TYPE_CHECKING:
    from torch import Tensor

    from tunefork._data import Dataset


class ClassifySettings(HeadSettings):
    """Classifier"""

    encoder_lrs: ClassVar[tuple[float, float]] = 3e-3, 3e-4

    problem: Problem = "auto"
    """What a record has. auto takes lists for several labels, and numbers for a number if any has a fraction."""

    @property
    def wanted_head(self) -> WantedHead:
        return WantedHead(problem=self.problem)


@dataclass(frozen=True, eq=False)
class Labelled(BatchItem):
    target: np.ndarray


class Classification(Objective[ClassifySettings, Labelled]):
    loss_weights: Mapping[str, float] = {"classification": 1.0}
    _head: Head

    def take_data(self, head: Head | None, datasets: Sequence[Dataset]) -> None:
        assert head
        self._head = head

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Labelled]:
        labels = (each.question.columns["label"] for each in examples if each.question)
        items = [
            Labelled(each.sequences, self._head.target_of(own)) for each, own in zip(examples, labels, strict=True)
        ]
        return Batch(items, dict.fromkeys(("classification", "accuracy"), len(items)))

    def loss_sums(self, forward: Forward, items: Sequence[Labelled]) -> Mapping[str, Tensor]:
        outputs = forward(sequences_of(items))
        targets = upload(np.stack([each.target for each in items]), outputs.device)
        if self._head.kind == "number":
            return {"classification": (outputs - targets).square().sum()}
        if self._head.kind == "label":
            losses = -outputs.log_softmax(1).gather(1, targets[:, None])
            is_right = outputs.argmax(1) == targets
        else:
            losses = binary_losses(outputs, targets).mean(1)
            is_right = ((outputs > 0) == (targets > 0)).all(1)
        return {"classification": losses.sum(), "accuracy": is_right.float().sum()}


def binary_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return (1 - targets) * logits - torch.nn.functional.logsigmoid(logits)


METHOD = Method(
    "Train a model to label texts, or to give them a number.",
    ClassifySettings,
    Classification,
    takes="classes",
    head=OutputKind.HEAD,
    measures={"loss": {"problem"}},
)
