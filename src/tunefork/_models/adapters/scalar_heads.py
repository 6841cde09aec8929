"""The layers with one output: a reward model's score, and PPO's value."""

from typing import Any

import torch
from torch import nn

from tunefork._core.errors import RefusedError
from tunefork._models.source import ModelSource


def new_value_head(model: Any, seed: int) -> nn.Linear:
    layer = nn.Linear(model.get_output_embeddings().weight.shape[1], 1)
    _draw(layer, seed)
    return layer


def prepare_score_layer(model: Any, source: ModelSource, seed: int) -> None:
    if not isinstance(getattr(model, "score", None), nn.Linear):
        raise RefusedError(f"A {model.config.model_type} model cannot be a reward model: it has no `score` layer.")
    model.score.float()
    if not source.is_reward_model and not model.score.weight.is_meta:
        _draw(model.score, seed)


def _draw(layer: nn.Linear, seed: int) -> None:
    """Small, so that first scores are near 0, and not 0, which would leave the backbone without a gradient."""
    nn.init.normal_(layer.weight, std=0.1 * layer.in_features**-0.5, generator=torch.Generator().manual_seed(seed))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
