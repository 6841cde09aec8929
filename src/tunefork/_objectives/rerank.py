"""A reranker, which reads a query and a document together. Each pair has a binary cross-entropy of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from tunefork._core.sequences import Example, OutputKind
from tunefork._objectives.base import Batch, Forward, Method, Objective, StepContext, sequences_of, upload
from tunefork._objectives.classify import Labelled, binary_losses
from tunefork._objectives.head_settings import HeadSettings, WantedHead

if TYPE_CHECKING:
    from torch import Tensor


class RerankSettings(HeadSettings):
    """Reranker"""

    encoder_lrs: ClassVar[tuple[float, float]] = 5e-4, 1e-4

    random_negatives: int = Field(WantedHead.random_negatives, ge=1, le=100)
    """A record with no negatives and no score gets so many of the other records' positives as negatives."""

    @property
    def wanted_head(self) -> WantedHead:
        return WantedHead(random_negatives=self.random_negatives)


def relevance_of(example: Example) -> np.ndarray:
    """Of each of its pairs: the record's score, or 1 for its positive, and 0 for each negative."""
    assert example.question
    first = float(example.question.columns["label"] or 1)
    return np.array([first, *[0] * (len(example.sequences) - 1)], np.float32)


class Reranking(Objective[RerankSettings, Labelled]):
    loss_weights: Mapping[str, float] = {"relevance": 1.0}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Labelled]:
        items = [
            Labelled([sequence], target)
            for example in examples
            for sequence, target in zip(example.sequences, relevance_of(example), strict=True)
        ]
        return Batch(items, dict.fromkeys(("relevance", "accuracy"), len(items)))

    def loss_sums(self, forward: Forward, items: Sequence[Labelled]) -> Mapping[str, Tensor]:
        logits = forward(sequences_of(items))
        targets = upload(np.stack([each.target for each in items]), logits.device)
        is_right = (logits > 0) == (targets > 0.5)
        return {"relevance": binary_losses(logits, targets).sum(), "accuracy": is_right.float().sum()}


METHOD = Method(
    "Train a model to score a query with a document.",
    RerankSettings,
    Reranking,
    takes="relevance",
    head=OutputKind.HEAD,
    measures={"loss": {"random_negatives"}},
)
