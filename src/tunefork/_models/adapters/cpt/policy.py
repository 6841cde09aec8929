"""A policy that reads every sequence after the tuned context of a CPT adapter.

Negative ids stand for the context's places, and the embedding layer is taught to answer for them. To the forest and
to the sampler the context is then a shared prefix like any other, which is computed once.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Device, Precision
from tunefork._models.policy import Policy, Readout
from tunefork._models.source import ModelSource

# The types of the first example's tokens. Each further example adds `LABEL` to them, and 0 is for the rest.
INPUT_TEMPLATE, INPUT, OUTPUT_TEMPLATE, LABEL = 1, 2, 3, 4
# Rounding can leave a projected vector this far out. Were it projected again, the number of passes would matter.
_SLACK = 1 + 1e-6


class _WithContextLabels(TokenSequence):
    """A sequence whose targets begin with the labels in the context."""


class CptPolicy(Policy):
    def __init__(self, model: Any, device: Device, precision: Precision) -> None:
        super().__init__(model, device, precision)
        config = model.active_peft_config
        types = np.array(config.cpt_tokens_type_mask)
        self.context_ids = -1 - np.arange(len(types), dtype=np.int32)
        is_label = (types > 0) & (types % LABEL == 0)
        # Labels never move, so their own ids can stand for them, as a target's must.
        labelled = np.where(is_label, config.cpt_token_ids, self.context_ids).astype(np.int32)
        self.labelled_context = TokenSequence(labelled, is_label)
        self._moves = torch.from_numpy(types % LABEL > 0).float()[:, None].to(device.torch)
        self._radii = self._encoder.get_epsilon()[:, None].to(device.torch)
        self.language_model.get_input_embeddings().forward = self._embed

    @property
    def _encoder(self) -> Any:
        return self.model.prompt_encoder[self.model.active_adapter]

    def rope_regime(self, length: int) -> Hashable:
        return super().rope_regime(len(self.context_ids) + length)

    def computed_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        return len(self._calls(sequences)) * len(self.context_ids) + super().computed_tokens(sequences)

    def with_soft_prompt(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        limit = getattr(self.language_model.config.get_text_config(), "max_position_embeddings", None)
        if limit and len(self.context_ids) + len(ids) > limit:
            raise RefusedError(
                f"The tuned context of {len(self.context_ids):,} tokens and a text of {len(ids):,} are over the "
                f"{limit:,} that the model takes. Use a shorter text, or an adapter with fewer --shots."
            )
        return np.concatenate([self.context_ids, ids])

    def training_targets(self, sequences: Sequence[TokenSequence]) -> tuple[Sequence[TokenSequence], int]:
        """CPT's loss, as peft has it: each record's targets and, once for each record, the labels in the context."""
        count = sum(each.target_count + self.labelled_context.target_count for each in sequences)
        return [_WithContextLabels(each.ids, each.trained) for each in sequences], count

    def _target_counts(self, sequences: Sequence[TokenSequence]) -> list[int]:
        return [self._joined(each).target_count for each in sequences]

    def take_images(self, source: ModelSource) -> None:
        if source.needs_tower:
            raise RefusedError("A model with a CPT adapter does not work with images.")

    def _forward_once(self, sequences: Sequence[TokenSequence], temperature: float, read: Readout | None) -> Tensor:
        return super()._forward_once([self._joined(each) for each in sequences], temperature, read)

    def _joined(self, sequence: TokenSequence) -> TokenSequence:
        ids, length = self.with_soft_prompt(sequence.ids), len(self.context_ids)
        trained = np.pad(sequence.trained, (length, 0))
        if isinstance(sequence, _WithContextLabels):
            ids[:length], trained[:length] = self.labelled_context.ids, self.labelled_context.trained
        return TokenSequence(ids, trained)

    def _own_forward(self, sequence: TokenSequence) -> tuple[Tensor, Any]:
        """Past peft's wrapper, which would put the context in front a second time."""
        logits = self.language_model(input_ids=self._upload(sequence.ids)[None], use_cache=False).logits[0]
        return logits.index_select(0, self._upload(self._output_positions(sequence))).float(), None

    def _embed(self, ids: Tensor) -> Tensor:
        layer = self.language_model.get_input_embeddings()
        words = type(layer).forward(layer, ids.clamp(min=0))
        context = self._projected_context().index_select(0, (-1 - ids).clamp(min=0).flatten())
        return torch.where((ids < 0)[..., None], context.to(words.dtype).view_as(words), words)

    def _projected_context(self) -> Tensor:
        """What peft's encoder gives, which waits for the device, and whose gradient mask is lost when weights move."""
        change = self._encoder.delta_embedding.weight
        with torch.no_grad():
            lengths = change.norm(dim=1, keepdim=True)
            change.mul_(torch.where(lengths > self._radii * _SLACK, self._radii / lengths, 1.0))
        return self._encoder.embedding.weight + change * self._moves
