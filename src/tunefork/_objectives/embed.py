"""An embedding model: each query should be nearest to its own positive, among all the documents of the step.

That loss needs the whole step at once. So the step is embedded without gradients, the loss gives its gradient by each
embedding, and each micro-batch is then replayed against that (GradCache; Gao et al. 2021, arXiv:2101.06983).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from tunefork._config.types import comma_separated
from tunefork._core.heads import Head
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, OutputKind
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, Objective, StepContext, sequences_of, upload
from tunefork._objectives.head_settings import HeadSettings, WantedHead

if TYPE_CHECKING:
    from torch import Tensor

    from tunefork._data import Dataset


class EmbedSettings(HeadSettings):
    """Embeddings"""

    encoder_lrs: ClassVar[tuple[float, float]] = 1e-3, 3e-4

    batch_size: int = Field(64, ge=1)
    """Records in one step, over all devices. Their documents are each other's negatives, in bounded memory."""
    scale: float = Field(20, gt=0)
    """Cosines are multiplied by this before the softmax."""
    matryoshka: Annotated[list[Annotated[int, Field(ge=1)]] | None, BeforeValidator(comma_separated)] = None
    """Also train the first so many dimensions to serve alone, as in 64,128."""
    pooling: Literal["auto", "cls", "mean", "lasttoken"] = "auto"
    """auto keeps an embedding model's own. Otherwise it is mean for an encoder, and lasttoken for a decoder."""
    query_prompt: str | None = None
    """Goes before each query, as in 'query: '. It is saved with the model. Default: the model's own."""
    document_prompt: str | None = None
    """Goes before each document. Default: the model's own."""

    @property
    def wanted_head(self) -> WantedHead:
        prompts = {"query": self.query_prompt, "document": self.document_prompt}
        return WantedHead(
            pooling=None if self.pooling == "auto" else self.pooling,
            prompts={role: text for role, text in prompts.items() if text is not None},
            least_width=max(self.matryoshka or [0]),
        )

    @model_validator(mode="after")
    def _both_passes_agree(self) -> Self:
        if self.lora_dropout:
            raise ValueError(
                "with lora_dropout, embed would replay another model than the one that embedded: set it to 0"
            )
        return self


@dataclass(frozen=True, eq=False)
class Replayed(BatchItem):
    """One text, with the loss's gradient by its embedding."""

    gradient: np.ndarray


@dataclass(frozen=True, eq=False)
class WholeStep(BatchItem):
    """The queries, their positives in the same order, and then the negatives."""

    # (queries, documents): where a document must not count against a query.
    is_excluded: np.ndarray


class Embedding(Objective[EmbedSettings, BatchItem]):
    loss_weights: Mapping[str, float] = {"ranking": 1.0}
    _known_pairs: np.ndarray

    def take_data(self, head: Head | None, datasets: Sequence[Dataset]) -> None:
        self._known_pairs = np.unique(np.concatenate([data.column("keys")["whole"] for data in datasets]))

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[BatchItem]:
        whole, counts = self._whole(examples), dict.fromkeys(("ranking", "loss", "accuracy"), len(examples))
        texts = [BatchItem([each]) for each in whole.sequences]
        if context.fits_one_micro_batch(texts):
            return Batch([whole], counts)
        vectors = torch.cat(context.forward_no_grad(texts)).requires_grad_()
        with torch.enable_grad():
            losses, is_right = self._losses(vectors, whole)
            (gradients,) = torch.autograd.grad(losses.sum(), vectors)
        items = [Replayed([each], own) for each, own in zip(whole.sequences, gradients.numpy(), strict=True)]
        return Batch(items, counts, {"loss": float(losses.sum()), "accuracy": float(is_right.sum())})

    def prepare_evaluation(self, examples: Sequence[Example], context: StepContext) -> Batch[BatchItem]:
        whole = self._whole(examples)
        vectors = torch.cat(context.forward_no_grad([BatchItem([each]) for each in whole.sequences]))
        by_name = dict(zip(("loss", "accuracy"), (each.tolist() for each in self._losses(vectors, whole)), strict=True))
        observations = [
            (name, example.row, value, 1.0)
            for name, values in by_name.items()
            for example, value in zip(examples, values, strict=True)
        ]
        sums = {name: sum(values) for name, values in by_name.items()}
        return Batch([], dict.fromkeys(sums, len(examples)), sums, observations=observations)

    def loss_sums(self, forward: Forward, items: Sequence[BatchItem]) -> Mapping[str, Tensor]:
        vectors = forward(sequences_of(items))
        if isinstance(items[0], WholeStep):
            losses, is_right = self._losses(vectors, items[0])
            return {"ranking": losses.sum(), "accuracy": is_right.sum()}
        gradients = np.stack([each.gradient for each in items if isinstance(each, Replayed)])
        return {"ranking": (vectors * upload(gradients, vectors.device)).sum()}

    def _whole(self, examples: Sequence[Example]) -> WholeStep:
        from tunefork._data.text_examples import pair_keys

        def in_order(by_example: Sequence[Sequence[Any]]) -> list[Any]:
            return [own[index] for index in (0, 1) for own in by_example] + [x for own in by_example for x in own[2:]]

        keys = np.array(in_order([each.question.columns["keys"] for each in examples if each.question]), np.uint64)
        queries, documents = keys[: len(examples), None], keys[len(examples) :]
        pairs, known = pair_keys(queries, documents), self._known_pairs
        is_excluded = (known[np.searchsorted(known, pairs).clip(max=len(known) - 1)] == pairs) | (queries == documents)
        np.fill_diagonal(is_excluded, False)
        return WholeStep(in_order([each.sequences for each in examples]), is_excluded)

    def _losses(self, vectors: Tensor, step: WholeStep) -> tuple[Tensor, Tensor]:
        """For each query: its loss, summed over the Matryoshka sizes, and whether its positive is the nearest."""
        count, is_excluded = len(step.is_excluded), upload(step.is_excluded, vectors.device)
        losses = []
        for size in sorted({*(self.settings.matryoshka or ()), vectors.shape[1]}):
            unit = torch.nn.functional.normalize(vectors[:, :size], dim=1)
            logits = (self.settings.scale * unit[:count] @ unit[count:].T).masked_fill(is_excluded, -torch.inf)
            losses.append(logits.logsumexp(1) - logits.diagonal())
        return torch.stack(losses).sum(0), (logits.diagonal() >= logits.amax(1)).float()


METHOD = Method(
    "Train an embedding model, from queries and their documents.",
    EmbedSettings,
    Embedding,
    takes="queries",
    head=OutputKind.HEAD,
    # The held-out records are ranked among 64 at a time, or among a step's if that is more.
    measures={"loss": {"scale", "matryoshka", "batch_size"}, "accuracy": {"batch_size"}},
)
