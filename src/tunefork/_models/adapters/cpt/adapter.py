"""Building peft's CPT adapter on a frozen model."""

import math
from dataclasses import asdict
from typing import Any

import torch
from peft import CPTConfig, get_peft_model

from tunefork._config import TrainSettings
from tunefork._core.errors import RefusedError
from tunefork._data import Dataset
from tunefork._models.adapters.cpt.context import Context, choose_context
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.source import ModelSource

# How far a token may move, as a share of an embedding's length. That length differs a hundredfold between models.
RADIUS_SHARE = 0.2
# peft's epsilon is the radius for a model of this width, and grows with the root of the width.
_WIDTH_OF_EPSILON = 2048


def with_cpt(model: Any, spec: ModelSpec) -> Any:
    settings, notes = spec.settings, spec.notes
    if "context" not in notes:
        notes["context"] = asdict(choose_context(spec.data, spec.source.tokenizer, settings.shots, settings.seed))
    context = Context(**notes["context"])
    epsilon = 1.0 if spec.empty else notes.setdefault("epsilon", _epsilon(model, context))
    config = CPTConfig(
        task_type="CAUSAL_LM",
        cpt_token_ids=context.token_ids,
        cpt_tokens_type_mask=context.token_types,
        opt_projection_epsilon=epsilon,
        opt_projection_format_epsilon=epsilon,
    )
    return get_peft_model(model, config)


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
