"""From a model's files to the model that trains, or to the one that was trained."""

from typing import Any

import torch
from peft import CPTConfig, PeftModel
from torch import nn

from tunefork._config import TrainSettings
from tunefork._data import Dataset
from tunefork._devices import Device, Precision
from tunefork._models.adapters.cpt.adapter import refuse_unfit_context, with_cpt
from tunefork._models.adapters.cpt.policy import CptPolicy
from tunefork._models.adapters.eva import with_eva
from tunefork._models.adapters.lora import lora_config, with_lora
from tunefork._models.adapters.merging import merged
from tunefork._models.adapters.saved import with_saved_adapter
from tunefork._models.adapters.scalar_heads import prepare_score_layer
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.adapters.tokens import make_room_for_tokens, trainable_tokens
from tunefork._models.loading import load_base_model
from tunefork._models.policy import Policy
from tunefork._models.quantization.quantize import quantise
from tunefork._models.source import ModelSource


def load_trainable_model(spec: ModelSpec) -> Any:
    """The model on the host. Weights that train are fp32, where small updates are not rounded away."""
    source, settings, device = spec.source, spec.settings, spec.device
    is_full = settings.adapter == "none"
    dtype = torch.float32 if is_full else spec.precision.dtype
    model = load_base_model(source, dtype, device, spec.empty, spec.score_head)
    make_room_for_tokens(model, source)
    if spec.score_head:
        prepare_score_layer(model, source, settings.seed)
    if is_full:
        if source.adapter and not spec.empty:
            model = merged(with_saved_adapter(model, source.adapter, device), device)
        # No text reaches the rest, such as a vision tower.
        model.requires_grad_(False)
        model.get_decoder().requires_grad_()
        (model.score if spec.score_head else model.get_output_embeddings()).requires_grad_()
    elif source.adapter:
        model = with_saved_adapter(model, source.adapter, device, spec.empty)
    else:
        model = _with_new_adapter(model, spec)
    if settings.quantize == "nf4":
        quantise(model, device)
    # Evaluation mode is what turns dropout off; gradients flow all the same.
    return model.eval()


def _with_new_adapter(model: Any, spec: ModelSpec) -> Any:
    settings = spec.settings
    if settings.adapter == "cpt":
        return with_cpt(model, spec)
    config = lora_config(model, settings, trainable_token_indices=trainable_tokens(model, spec))
    if settings.adapter == "eva":
        return with_eva(model, config, spec)
    return with_lora(model, config, spec.device, settings.seed)


def load_frozen_model(source: ModelSource, device: Device, precision: Precision) -> Any:
    """A language model or a reward model on the host, as it was trained."""
    model = load_base_model(source, precision.dtype, device, score_head=source.is_reward_model)
    make_room_for_tokens(model, source)
    if source.adapter:
        if source.is_reward_model:
            model.score.float()
        model = with_saved_adapter(model, source.adapter, device)
    if source.quantize == "nf4":
        quantise(model, device)
    return model.requires_grad_(False).eval()


def policy_of(model: Any, device: Device, precision: Precision, value_head: nn.Linear | None = None) -> Policy:
    """The policy for any model. That of a CPT model puts the context before all that it reads or samples."""
    if isinstance(model, PeftModel) and isinstance(model.active_peft_config, CPTConfig):
        return CptPolicy(model, device, precision)
    return Policy(model, device, precision, value_head)


def refuse_unfit_data(source: ModelSource, settings: TrainSettings, data: Dataset, held_out: Dataset | None) -> None:
    """What the adapter cannot do with this data, as far as that is known without the weights."""
    if settings.adapter == "cpt":
        refuse_unfit_context(source, settings, data, held_out)
