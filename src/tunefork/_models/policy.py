"""The model as an objective sees it."""

from collections.abc import Collection, Hashable, Sequence
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tunefork._devices import Device, Precision
from tunefork._errors import RefusedError
from tunefork._forest import count_nodes, grow_forest
from tunefork._models.attention import (
    FOREST_ATTENTION,
    ForestAttention,
    UnsupportedAttentionError,
    has_window,
    rope_thresholds,
)
from tunefork._models.fused import fused_forwards
from tunefork._models.head import ChunkedHead
from tunefork._sequences import TokenSequence


class FastPath(StrEnum):
    """Each has a plain twin: the model's own head, its own layers, and each sequence alone."""

    HEAD = "chunked_head"
    LAYERS = "fused_layers"
    # It builds on the chunked head, since the model's own would score every node.
    FOREST = "prefix_forest"


class Head(StrEnum):
    """What a policy gives for each target, in fp32."""

    TOKENS = "its log-probability"
    SCORE = "a reward model's score of the sequence up to and with it"
    TOKENS_AND_VALUES = "two columns: its log-probability, and the value of the state before it"


class Policy(nn.Module):
    """The one root module. Only it is called, so that whatever wraps it sees every pass."""

    def __init__(self, model: Any, device: Device, precision: Precision) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.precision = precision
        self.fast_paths: frozenset[FastPath] = frozenset()
        self.attention_span = device.attention_span
        self._own_attention = model.config._attn_implementation
        self.head = ChunkedHead.of(model.config, device, precision.dtype)
        self._fused = fused_forwards(model, device, precision.dtype)
        self._rope_thresholds = rope_thresholds(model.config)

    @property
    def language_model(self) -> Any:
        """The transformers model, with any adapter layers in place."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def use(self, fast_paths: Collection[FastPath]) -> None:
        self.fast_paths = frozenset(fast_paths)
        attention = FOREST_ATTENTION if FastPath.FOREST in fast_paths else self._own_attention
        self.language_model.config._attn_implementation = attention
        for module, forward in self._fused.items():
            _replace_forward(module, forward if FastPath.LAYERS in fast_paths else None)

    def recompute_activations(self, enabled: bool) -> None:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        if enabled and not self.layers:
            raise RefusedError(
                "This model marks no layers to recompute. Pass --no-recompute, with a lower --max-length."
            )
        for layer in self.layers:
            own = partial(type(layer).forward, layer)
            recomputed = partial(checkpoint, own, use_reentrant=False, preserve_rng_state=False)
            _replace_forward(layer, recomputed if enabled else None)

    def regime(self, length: int) -> Hashable:
        """Sequences can share a pass only where this is the same for their lengths."""
        return tuple(length > threshold for threshold in self._rope_thresholds)

    def computed_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        return count_nodes(sequences) if FastPath.FOREST in self.fast_paths else sum(map(len, sequences))

    def forward(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The log-probability of every target, sequence after sequence, in fp32."""
        with self.precision.autocast(self.device):
            if FastPath.HEAD not in self.fast_paths:
                return torch.cat([self._plain_logprobs(sequence) for sequence in sequences])
            if FastPath.FOREST in self.fast_paths and len({self.regime(len(each)) for each in sequences}) == 1:
                hidden = self._hidden_in_forest(sequences)
            else:
                hidden = torch.cat([self._hidden_alone(sequence) for sequence in sequences])
            targets = self._tensor(np.concatenate([sequence.ids[sequence.trained] for sequence in sequences]))
            return self.head(self.language_model.get_output_embeddings(), hidden, targets)

    def _plain_logprobs(self, sequence: TokenSequence) -> Tensor:
        logits = self.model(input_ids=self._tensor(sequence.ids)[None], use_cache=False).logits[0]
        logprobs = logits.index_select(0, self._tensor(_predictors(sequence))).float().log_softmax(dim=1)
        return logprobs.gather(1, self._tensor(sequence.ids[sequence.trained])[:, None])[:, 0]

    def _hidden_alone(self, sequence: TokenSequence) -> Tensor:
        if FastPath.FOREST in self.fast_paths:
            return self._hidden_in_forest([sequence])
        return self._backbone(sequence.ids).index_select(0, self._tensor(_predictors(sequence)))

    def _hidden_in_forest(self, sequences: Sequence[TokenSequence]) -> Tensor:
        forest = grow_forest(sequences)
        attention = ForestAttention(forest, self.device, self.attention_span)
        hidden = self._backbone(
            forest.tokens, position_ids=self._tensor(forest.positions)[None], forest_attention=attention
        )
        if has_window(self.language_model.config) and not attention.has_seen_window:
            raise UnsupportedAttentionError("it does not tell its attention of its sliding window")
        nodes = [path[_predictors(sequence)] for path, sequence in zip(forest.paths, sequences, strict=True)]
        return hidden.index_select(0, self._tensor(np.concatenate(nodes)))

    def _backbone(self, ids: np.ndarray, **arguments: Any) -> Tensor:
        output = self.language_model.base_model(input_ids=self._tensor(ids)[None], use_cache=False, **arguments)
        return output.last_hidden_state[0]

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return torch.from_numpy(integers.astype(np.int64)).to(self.device.torch)


def _predictors(sequence: TokenSequence) -> np.ndarray:
    """The positions whose next token is a target."""
    return np.flatnonzero(sequence.trained) - 1


def _replace_forward(module: nn.Module, forward: Any) -> None:
    """With None, the class's own `forward` shows again."""
    vars(module).pop("forward", None)
    if forward is not None:
        module.forward = forward
