"""From a model's files to the model that trains, or to the one that was trained."""

from typing import Any

import torch

from tunefork._adapters.borrowing import merged
from tunefork._adapters.cpt import with_cpt
from tunefork._adapters.eva import with_eva
from tunefork._adapters.lora import lora_config, with_lora
from tunefork._adapters.quantising import quantise
from tunefork._adapters.request import Request
from tunefork._adapters.saved import with_saved_adapter
from tunefork._adapters.scalar_heads import prepare_score_layer
from tunefork._adapters.tokens import make_room_for_tokens, trainable_tokens
from tunefork._devices import Device, Precision
from tunefork._models.loading import load_base_model
from tunefork._models.source import ModelSource


def load_trainable_model(request: Request) -> Any:
    """The model on the host. Weights that train are fp32, where small updates are not rounded away."""
    source, settings, device = request.source, request.settings, request.device
    is_full = settings.adapter == "none"
    dtype = torch.float32 if is_full else request.precision.dtype
    model = load_base_model(source, dtype, device, request.empty, request.scores)
    make_room_for_tokens(model, source)
    if request.scores:
        prepare_score_layer(model, source, settings.seed)
    if is_full:
        if source.adapter and not request.empty:
            model = merged(with_saved_adapter(model, source.adapter, device), device)
        # No text reaches the rest, such as a vision tower.
        model.requires_grad_(False)
        model.get_decoder().requires_grad_()
        (model.score if request.scores else model.get_output_embeddings()).requires_grad_()
    elif source.adapter:
        model = with_saved_adapter(model, source.adapter, device, request.empty)
    else:
        model = _with_new_adapter(model, request)
    if settings.quantize == "nf4":
        quantise(model, device)
    # Evaluation mode is what turns dropout off; gradients flow all the same.
    return model.eval()


def _with_new_adapter(model: Any, request: Request) -> Any:
    settings = request.settings
    if settings.adapter == "cpt":
        return with_cpt(model, request)
    config = lora_config(model, settings, trainable_token_indices=trainable_tokens(model, request))
    if settings.adapter == "eva":
        return with_eva(model, config, request)
    return with_lora(model, config, request.device, settings.seed)


def load_frozen_model(source: ModelSource, device: Device, precision: Precision) -> Any:
    """A language model or a reward model on the host, as it was trained."""
    model = load_base_model(source, precision.dtype, device, scores=source.is_reward_model)
    make_room_for_tokens(model, source)
    if source.adapter:
        if source.is_reward_model:
            model.score.float()
        model = with_saved_adapter(model, source.adapter, device)
    if source.quantize == "nf4":
        quantise(model, device)
    return model.requires_grad_(False).eval()
