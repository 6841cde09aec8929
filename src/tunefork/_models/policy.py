"""The model as an objective sees it."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tunefork._devices import Device, Precision, upload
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
from tunefork._models.token_rows import lean_lookups, rows_of, without_rows
from tunefork._sequences import TokenSequence


class FastPath(StrEnum):
    """Each has a plain twin: the model's own head, its own layers, and each sequence alone."""

    HEAD = "chunked_head"
    # It builds on the chunked head, since the model's own would score every node.
    FOREST = "prefix_forest"
    LAYERS = "fused_layers"


class Head(StrEnum):
    """What a policy gives for each target, in fp32."""

    TOKENS = "its log-probability"
    SCORE = "a reward model's score of the sequence up to and with it"
    TOKENS_AND_VALUES = "two columns: its log-probability, and the value of the state before it"


class Policy(nn.Module):
    """The one root module. Only it is called, so that whatever wraps it sees every pass."""

    def __init__(self, model: Any, device: Device, precision: Precision, value_head: nn.Linear | None = None) -> None:
        """`model` is a causal language model, or a classifier with one label, which gives `Head.SCORE`."""
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.device = device
        self.precision = precision
        self.fast_paths: frozenset[FastPath] = frozenset()
        self.attention_span = device.attention_span
        self._own_attention = model.config._attn_implementation
        self._head = ChunkedHead.of(model.config, device, precision.dtype)
        self._lookups = lean_lookups(self.language_model)
        self._fused = fused_forwards(model, device, precision.dtype)
        self._recomputes = False
        self._rope_thresholds = rope_thresholds(model.config)
        # Under FSDP: from this rank's number of calls to the backbone in a pass, the most that any rank has.
        self.most_calls: Callable[[int], int] = lambda own: own

    @property
    def language_model(self) -> Any:
        """The transformers model, with any adapter layers in place."""
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def is_scorer(self) -> bool:
        return self.language_model.get_output_embeddings() is None

    @property
    def output_layer(self) -> Any:
        """Without the rows of any tokens that train beside an adapter, which `head` puts in."""
        model = self.language_model
        return model.score if self.is_scorer else without_rows(model.get_output_embeddings())

    @property
    def head(self) -> ChunkedHead:
        return replace(self._head, token_rows=rows_of(self.language_model.get_output_embeddings()))

    @property
    def layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def trainable(self) -> dict[str, nn.Parameter]:
        named = ((name.removeprefix("model."), weight) for name, weight in self.named_parameters())
        return {name: weight for name, weight in named if weight.requires_grad}

    def use(self, fast_paths: Collection[FastPath]) -> None:
        self.fast_paths = frozenset(fast_paths)
        attention = FOREST_ATTENTION if FastPath.FOREST in fast_paths else self._own_attention
        self.language_model.config._attn_implementation = attention
        self._install_forwards()

    def recompute_activations(self, enabled: bool) -> None:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        if enabled and not self.layers:
            raise RefusedError(
                "This model marks no layers to recompute. Pass --no-recompute, with a lower --max-length."
            )
        self._recomputes = enabled
        self._install_forwards()

    def _install_forwards(self) -> None:
        forwards = dict(self._fused) if FastPath.LAYERS in self.fast_paths else {}
        for layer in self.layers if self._recomputes else []:
            inner = forwards.get(layer) or partial(type(layer).forward, layer)
            forwards[layer] = partial(checkpoint, inner, use_reentrant=False, preserve_rng_state=False)
        if FastPath.HEAD in self.fast_paths:
            forwards |= self._lookups
        for module in (*self._fused, *self._lookups, *self.layers):
            _replace_forward(module, forwards.get(module))

    def regime(self, length: int) -> Hashable:
        """Sequences can share a pass only where this is the same for their lengths."""
        return tuple(length > threshold for threshold in self._rope_thresholds)

    def computed_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        return count_nodes(sequences) if FastPath.FOREST in self.fast_paths else sum(map(len, sequences))

    def forward(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> Tensor:
        """What the `Head` gives for every target, sequence after sequence."""
        is_forest = FastPath.FOREST in self.fast_paths
        if is_forest and not self._rope_thresholds:
            return self._together(sequences, temperature)
        is_one_regime = len({self.regime(len(each)) for each in sequences}) == 1
        pieces = [sequences] if is_forest and is_one_regime else [[each] for each in sequences]
        idle = self.most_calls(len(pieces)) - len(pieces)
        outputs = [self._together(piece, temperature) for piece in pieces + pieces[:1] * idle]
        # An idle call must have a backward pass too, and so an empty place in the result.
        return torch.cat([output if index < len(pieces) else output[:0] for index, output in enumerate(outputs)])

    def call(self, work: Callable[[], None]) -> None:
        """A second way in, which FSDP surrounds as it does `forward`."""
        work()

    def _together(self, sequences: Sequence[TokenSequence], temperature: float) -> Tensor:
        """One call to the backbone. Without the forest, it takes one sequence."""
        targets = self._tensor(np.concatenate([sequence.ids[sequence.trained] for sequence in sequences]))
        with self.precision.autocast(self.device):
            if self.is_scorer:
                return _scalars(self.output_layer, self._hidden(sequences))
            if FastPath.HEAD in self.fast_paths:
                hidden = self._hidden(sequences)
                logprobs = replace(self.head, temperature=temperature)(self.output_layer, hidden, targets)
            else:
                logprobs, hidden = self._through_own_head(sequences[0], targets, temperature)
        return logprobs if self.value_head is None else torch.stack([logprobs, _scalars(self.value_head, hidden)], 1)

    def _through_own_head(self, sequence: TokenSequence, targets: Tensor, temperature: float) -> tuple[Tensor, Any]:
        wants_hidden, places = self.value_head is not None, self._tensor(self._read_at(sequence))
        ids = self._tensor(sequence.ids)[None]
        output = self.model(input_ids=ids, use_cache=False, output_hidden_states=wants_hidden)
        logprobs = (output.logits[0].index_select(0, places).float() / temperature).log_softmax(dim=1)
        hidden = output.hidden_states[-1][0].index_select(0, places) if wants_hidden else None
        return logprobs.gather(1, targets[:, None])[:, 0], hidden

    def _hidden(self, sequences: Sequence[TokenSequence]) -> Tensor:
        if FastPath.FOREST not in self.fast_paths:
            return self._backbone(sequences[0].ids).index_select(0, self._tensor(self._read_at(sequences[0])))
        forest = grow_forest(sequences)
        attention = ForestAttention(forest, self.device, self.attention_span)
        hidden = self._backbone(
            forest.tokens, position_ids=self._tensor(forest.positions)[None], forest_attention=attention
        )
        if has_window(self.language_model.config) and not attention.has_seen_window:
            raise UnsupportedAttentionError("it does not tell its attention of its sliding window")
        nodes = [path[self._read_at(sequence)] for path, sequence in zip(forest.paths, sequences, strict=True)]
        return hidden.index_select(0, self._tensor(np.concatenate(nodes)))

    def _read_at(self, sequence: TokenSequence) -> np.ndarray:
        """A token is predicted at the position before it, and scored at its own."""
        return np.flatnonzero(sequence.trained) - (0 if self.is_scorer else 1)

    def _backbone(self, ids: np.ndarray, **arguments: Any) -> Tensor:
        output = self.language_model.base_model(input_ids=self._tensor(ids)[None], use_cache=False, **arguments)
        return output.last_hidden_state[0]

    def _tensor(self, integers: np.ndarray) -> Tensor:
        return upload(integers, self.device.torch)


def _scalars(layer: Any, hidden: Tensor) -> Tensor:
    """A layer with one output, in fp32: as a matrix product, autocast would round it."""
    scalars = (hidden.float() * layer.weight.float()).sum(dim=1)
    return scalars if layer.bias is None else scalars + layer.bias.float()


def _replace_forward(module: nn.Module, forward: Any) -> None:
    """With None, the class's own `forward` shows again."""
    vars(module).pop("forward", None)
    if forward is not None:
        module.forward = forward
