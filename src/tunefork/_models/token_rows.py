"""The few rows that train in a frozen embedding or head, read without peft's copy of the whole matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from tunefork._devices import upload
from tunefork._kernels.head import TokenRows


def without_rows(layer: Any) -> Any:
    return layer.original_module if isinstance(layer, TrainableTokensWrapper) else layer


def rows_of(layer: Any) -> TokenRows | None:
    """Good for one pass only, since FSDP swaps the weights."""
    return _rows(layer) if isinstance(layer, TrainableTokensWrapper) else None


def lean_lookups(model: Any) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """A `forward` for the embedding, if some of its rows train."""
    layer = model.get_input_embeddings()
    return {layer: partial(_look_up, layer)} if isinstance(layer, TrainableTokensWrapper) else {}


def _rows(layer: Any) -> TokenRows:
    values = layer.token_adapter.trainable_tokens_delta[layer.active_adapters[0]]
    return TokenRows(upload(torch.tensor(_ids(layer)), values.device), values)


def _ids(layer: Any) -> list[int]:
    return layer.token_adapter.token_indices[layer.active_adapters[0]]


def _look_up(layer: Any, tokens: Tensor) -> Tensor:
    embedding, ids, rows = layer.original_module, _ids(layer), _rows(layer)
    frozen = embedding(tokens)
    matches = tokens[..., None] == rows.ids
    places = (matches * torch.arange(len(ids), device=tokens.device)).sum(dim=-1)
    # As in the whole matrix, the padding token's row gets no gradient from here.
    padding = ids.index(embedding.padding_idx) if embedding.padding_idx in ids else None
    trained = nn.functional.embedding(places, rows.values, padding).to(frozen.dtype)
    if (scale := getattr(embedding, "embed_scale", None)) is not None:
        trained = trained * (scale.to(frozen.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where(matches.any(dim=-1, keepdim=True), trained, frozen)
