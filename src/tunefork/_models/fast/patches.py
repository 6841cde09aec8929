"""Switching a model's fast paths and gradient checkpointing on and off, by replacing its modules' `forward`."""

from collections.abc import Collection
from enum import StrEnum
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tunefork._core.errors import RefusedError
from tunefork._core.private_api import attention_implementation, set_attention_implementation
from tunefork._devices import Device
from tunefork._models.adapters.token_rows import lean_lookups
from tunefork._models.fast.attention import FOREST_ATTENTION
from tunefork._models.fast.layers import fused_forwards
from tunefork._models.structure import decoder_layers, language_model_of


class FastPath(StrEnum):
    """Each has a reference implementation: the model's own head, its own layers, and each sequence alone."""

    HEAD = "chunked_head"
    # It builds on the chunked head, since the model's own would score every node.
    FOREST = "prefix_forest"
    LAYERS = "fused_layers"


class Patches:
    """With no fast path and no gradient checkpointing, the model is as transformers and peft made it."""

    def __init__(self, model: Any, device: Device, dtype: torch.dtype) -> None:
        self.fast_paths: frozenset[FastPath] = frozenset()
        self._model = model
        self._own_attention = attention_implementation(model)
        self._lookups = lean_lookups(language_model_of(model))
        self._fused = fused_forwards(model, device, dtype)
        self._checkpoints_layers = False

    def use(self, fast_paths: Collection[FastPath]) -> None:
        self.fast_paths = frozenset(fast_paths)
        attention = FOREST_ATTENTION if FastPath.FOREST in fast_paths else self._own_attention
        set_attention_implementation(language_model_of(self._model), attention)
        self._install_forwards()

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        """transformers' own switch works only in training mode, which would turn dropout on."""
        if enabled and not decoder_layers(self._model):
            raise RefusedError(
                "This model marks no layers to recompute. Pass --no-recompute, with a lower --max-length."
            )
        self._checkpoints_layers = enabled
        self._install_forwards()

    def _install_forwards(self) -> None:
        layers = decoder_layers(self._model)
        forwards = dict(self._fused) if FastPath.LAYERS in self.fast_paths else {}
        for layer in layers if self._checkpoints_layers else []:
            inner = forwards.get(layer) or partial(type(layer).forward, layer)
            forwards[layer] = partial(checkpoint, inner, use_reentrant=False, preserve_rng_state=False)
        if FastPath.HEAD in self.fast_paths:
            forwards |= self._lookups
        for module in (*self._fused, *self._lookups, *layers):
            _replace_forward(module, forwards.get(module))


def _replace_forward(module: nn.Module, forward: Any) -> None:
    """With None, the class's own `forward` shows again."""
    vars(module).pop("forward", None)
    if forward is not None:
        module.forward = forward
