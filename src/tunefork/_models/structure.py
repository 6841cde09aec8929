"""Finding the parts of a transformers model, with or without a peft model around it."""

from typing import Any

from peft import PeftModel
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D


def language_model_of(model: Any) -> Any:
    """The transformers model, with any adapter layers in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def has_score_head(model: Any) -> bool:
    """A reward model has a `score` layer in place of a language model's head."""
    return model.get_output_embeddings() is None


def decoder_layers(model: Any) -> list[nn.Module]:
    """What gradient checkpointing recomputes and FSDP gathers, one at a time."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def linear_layers(model: Any) -> list[str]:
    """The names of the text decoder's linear layers.

    peft's "all-linear" would add a vision tower that no text reaches, routers, and stacks of experts, of which it
    keeps a merged copy for the backward pass.
    """
    # A state-space mixer's kernels read its output weight directly, past any adapter.
    unreachable = {getattr(module, "out_proj", None) for module in model.modules() if hasattr(module, "A_log")}
    heads = {model.get_output_embeddings(), getattr(model, "score", None)}
    wanted = set(model.get_decoder().modules()) - unreachable - heads
    return [name for name, module in model.named_modules() if module in wanted and _is_linear(module)]


def _is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)
