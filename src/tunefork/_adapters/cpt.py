"""Context-aware prompt tuning: the model is frozen, and the embeddings of some examples before each record train."""

import math
from dataclasses import asdict
from typing import Any

import torch
from peft import CPTConfig, PeftModel, get_peft_model
from torch import nn

from tunefork._adapters.cpt_context import Context, choose_context
from tunefork._adapters.request import Request
from tunefork._config import TrainSettings
from tunefork._data import Dataset
from tunefork._devices import Device, Precision
from tunefork._errors import RefusedError
from tunefork._models.context_policy import ContextPolicy
from tunefork._models.policy import Policy
from tunefork._models.source import ModelSource

# How far a token may move, as a share of an embedding's length. That length differs a hundredfold between models.
RADIUS_SHARE = 0.2
# peft's epsilon is the radius for a model of this width, and grows with the root of the width.
_WIDTH_OF_EPSILON = 2048


def with_cpt(model: Any, request: Request) -> Any:
    settings, notes = request.settings, request.notes
    if "context" not in notes:
        notes["context"] = asdict(choose_context(request.data, request.source.tokenizer, settings.shots, settings.seed))
    context = Context(**notes["context"])
    epsilon = 1.0 if request.empty else notes.setdefault("epsilon", _epsilon(model, context))
    config = CPTConfig(
        task_type="CAUSAL_LM",
        cpt_token_ids=context.token_ids,
        cpt_tokens_type_mask=context.token_types,
        opt_projection_epsilon=epsilon,
        opt_projection_format_epsilon=epsilon,
    )
    return get_peft_model(model, config)


def policy_of(model: Any, device: Device, precision: Precision, value_head: nn.Linear | None = None) -> Policy:
    """The policy for any model. That of a CPT model puts the context before all that it reads or samples."""
    if isinstance(model, PeftModel) and isinstance(model.active_peft_config, CPTConfig):
        return ContextPolicy(model, device, precision)
    return Policy(model, device, precision, value_head)


def refuse_unfit_context(source: ModelSource, settings: TrainSettings, data: Dataset, held_out: Dataset | None) -> None:
    """Needs no weights."""
    length = len(choose_context(data, source.tokenizer, settings.shots, settings.seed).token_ids)
    longest, limit = max(data.longest, held_out.longest if held_out else 0), source.context_length
    if limit and length + longest > limit:
        raise RefusedError(
            f"The context of {length:,} tokens and the longest record, of {longest:,}, are over the {limit:,} that "
            "the model takes. Lower --shots or --max-length."
        )


@torch.no_grad()
def _epsilon(model: Any, context: Context) -> float:
    embeddings = model.get_input_embeddings()(torch.tensor(context.token_ids)).float()
    radius = RADIUS_SHARE * float(embeddings.norm(dim=1).median())
    return radius * math.sqrt(_WIDTH_OF_EPSILON / embeddings.shape[1])
