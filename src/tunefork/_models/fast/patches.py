"""Switching a model's fast paths and savings of memory on and off, by replacing its modules' `forward`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from tunefork._core.errors import RefusedError
from tunefork._core.private_api import attention_implementation, set_attention_implementation
from tunefork._devices import Device
from tunefork._models.expert_parallel import share_of
from tunefork._models.fast.attention import FOREST_ATTENTION, ForestLayout
from tunefork._models.fast.folding import Folding, tokenwise_blocks
from tunefork._models.fast.layers import FusedModel
from tunefork._models.fast.projections import OperandCache
from tunefork._models.fast.savings import Savings, Tiles, recomputed, tiled_blocks, waiting_on_host
from tunefork._models.structure import backbone_of, decoder_layers, language_model_of, outermost_experts
from tunefork._models.token_rows import lean_lookups


class FastPath(StrEnum):
    """Each has a reference implementation: the model's own head, its own layers, and each sequence alone."""

    HEAD = "chunked_head"
    # It builds on the chunked head, since the model's own would score every node.
    FOREST = "prefix_forest"
    LAYERS = "fused_layers"


class Patches:
    """With no fast path, savings or expert parallelism, the model is as transformers and peft made it."""

    def __init__(self, model: Any, device: Device, dtype: torch.dtype) -> None:
        self.fast_paths: frozenset[FastPath] = frozenset()
        self.layout = ForestLayout.FLAT
        self.backbone = backbone_of(model)
        self._model, self._device, self._dtype = model, device, dtype
        self._own_attention = attention_implementation(self.backbone)
        self.savings = Savings()
        self._tiles = Tiles()
        self._folding: Folding | None = None
        self._cache = OperandCache()
        # What each replaced `forward` was: None for its class's own, or a kernel that transformers put in.
        self._replaced: dict[nn.Module, Any] = {}

    @property
    def folds(self) -> bool:
        return FastPath.FOREST in self.fast_paths and self.layout is not ForestLayout.FLAT

    @property
    def uses_forest_attention(self) -> bool:
        return FastPath.FOREST in self.fast_paths and self.layout is not ForestLayout.FOLDED_OWN_ATTENTION

    @property
    def is_flat(self) -> bool:
        return FastPath.FOREST in self.fast_paths and self.layout is ForestLayout.FLAT

    @property
    def whole_layers(self) -> Collection[nn.Module]:
        """The decoder layers that now run fused whole. They take one flat row."""
        return self.fused.layers.keys() if self.is_flat and FastPath.LAYERS in self.fast_paths else ()

    @property
    def tiles_whole_layers(self) -> bool:
        """Whether tiles would take in all of every layer but its attention."""
        return len(self.whole_layers) == len(decoder_layers(self._model)) and not outermost_experts(self.backbone)

    @property
    def narrows_last_layer(self) -> bool:
        return bool(self.whole_layers) and self._last_layer in self.whole_layers

    @cached_property
    def _last_layer(self) -> nn.Module:
        return decoder_layers(self._model)[-1]

    def cached_weights(self, joins: bool = False) -> AbstractContextManager[None]:
        """Caches the weights' casts, DoRA's norms and, with `joins`, merged copies. The weights must not change."""
        # A pass keeps the bases' casts anyway, unless it recomputes.
        return self._cache.in_use(holds_bases=not self.savings.recompute, joins=joins)

    @property
    def joins_weights(self) -> bool:
        return self._cache.joins

    @cached_property
    def fused(self) -> FusedModel:
        """Made when first used, by which time the layers have been read and quantised."""
        return FusedModel(self._model, self._device, self._dtype, self._cache, self._tiles)

    def use(self, fast_paths: Collection[FastPath], layout: ForestLayout | None = None) -> None:
        self.fast_paths, self.layout = frozenset(fast_paths), layout or self.layout
        attention = FOREST_ATTENTION if self.uses_forest_attention else self._own_attention
        set_attention_implementation(self.backbone, attention)
        self._install_forwards()

    @contextmanager
    def in_fp32(self, fuses_layers: bool) -> Iterator[None]:
        """For checking a layer whose weights have been upcast."""
        paths, fused = self.fast_paths, self.fused
        if fuses_layers:
            self.fused = FusedModel(self._model, self._device, torch.float32, OperandCache(), self._tiles)
        self.use(paths if fuses_layers else paths - {FastPath.LAYERS})
        try:
            yield
        finally:
            self.fused = fused
            self.use(paths)

    def save_memory(self, savings: Savings) -> None:
        """transformers' own gradient checkpointing works only in training mode, which would turn dropout on."""
        if savings.recompute and not decoder_layers(self._model):
            raise RefusedError(
                "This model marks no layers to recompute. Pass --no-recompute, with a lower --max-length."
            )
        self.savings, self._tiles.is_on = savings, savings.tile_mlps
        self._install_forwards()

    def set_gradient_checkpointing(self, enabled: bool) -> None:
        """With no other saving."""
        self.save_memory(Savings(recompute=enabled))

    @contextmanager
    def saving_memory(self, savings: Savings) -> Iterator[None]:
        before = self.savings
        self.save_memory(savings)
        try:
            yield
        finally:
            self.save_memory(before)

    @contextmanager
    def folded_by(self, folding: Folding | None) -> Iterator[None]:
        before, self._folding = self._folding, folding
        try:
            yield
        finally:
            self._folding = before

    def _install_forwards(self) -> None:
        for module, forward in self._replaced.items():
            del module.forward
            if forward:
                module.forward = forward
        layers = decoder_layers(self._model)
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        if FastPath.LAYERS in self.fast_paths:
            # A layer that is fused whole takes one flat row.
            forwards |= self.fused.parts | ({} if self.folds else self.fused.layers)
        for block in tiled_blocks(self.backbone, layers) if self.savings.tile_mlps else ():
            forwards[block] = partial(self._tiles, forwards.get(block, block.forward))
        for outer, experts in outermost_experts(self.backbone):
            if share := share_of(experts):
                forwards[outer] = partial(share.forward, forwards.get(outer, outer.forward))
        for block, takes_rows in tokenwise_blocks(layers).items() if self.folds else ():
            forwards[block] = partial(self._fold_around, forwards.get(block, block.forward), takes_rows)
        for layer in layers if self.savings.recompute else ():
            forwards[layer] = partial(self._checkpointed, forwards.get(layer, layer.forward))
        if FastPath.HEAD in self.fast_paths:
            forwards |= lean_lookups(language_model_of(self._model))
        self._replaced = {module: vars(module).get("forward") for module in forwards}
        for module, forward in forwards.items():
            module.forward = forward

    def _fold_around(self, forward: Callable[..., Any], takes_rows: bool, *arguments: Any, **keywords: Any) -> Any:
        folding, first = self._folding, next(iter((*arguments, *keywords.values())))
        if folding is None or not folding.is_batch(first, takes_rows):
            return forward(*arguments, **keywords)
        with self.folded_by(None):  # The blocks inside this one are given nodes already.
            return folding.around(forward, takes_rows, *arguments, **keywords)

    def _checkpointed(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        folding = self._folding

        def recomputable(*inputs: Any) -> Any:
            # By the backward pass, other batches have been through the model.
            with self.folded_by(folding):
                return forward(*inputs, **keywords)

        with waiting_on_host(arguments[0]) if self.savings.offload_activations else nullcontext():
            return recomputed(recomputable, *arguments)
