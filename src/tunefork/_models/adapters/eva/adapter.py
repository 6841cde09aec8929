"""From the components that EVA finds, or the ranks that a run noted, to an adapter."""

from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig

from tunefork._models.adapters.eva.search import find_components
from tunefork._models.adapters.lora import with_lora
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.structure import text_only_name


def with_eva(model: Any, config: LoraConfig, spec: ModelSpec) -> Any:
    device, seed, notes = spec.device, spec.settings.seed, spec.notes
    if spec.empty:
        return with_lora(model, config, device, seed)
    if spec.has_checkpoint:
        # The checkpoint brings A. A reference needs none of the first A, since its B is zero.
        # The first release noted a multimodal model's layers by their text-only names.
        noted = {text_only_name(name): rank for name, rank in notes["ranks"].items()}
        ranks = {
            name: noted[text_only_name(name)] for name, _ in model.named_modules() if text_only_name(name) in noted
        }
        return with_lora(model, _with_ranks(config, ranks), device, seed)
    targets = set(config.target_modules or ())
    found = find_components(model, [name for name, _ in model.named_modules() if name in targets], spec)
    ranks = {name: len(rows) for name, rows in found.components.items()}
    notes.update(ranks=ranks, batches=found.batches, converged=not found.unconverged)
    adapted = with_lora(model, _with_ranks(config, ranks), device, seed)
    with torch.no_grad():
        for name, rows in found.components.items():
            if len(rows):
                model.get_submodule(name).lora_A[adapted.active_adapter].weight.copy_(rows)
    return adapted


def _with_ranks(config: LoraConfig, ranks: dict[str, int]) -> LoraConfig:
    """The patterns that `initialize_lora_eva_weights` would write.

    That function rounds A to the frozen weights' dtype, and shortens the targets to names that also match the
    layers of rank 0, which then come back without weights when the adapter is loaded.
    """
    changed = {name: rank for name, rank in ranks.items() if rank not in (0, config.r)}
    return replace(
        config,
        target_modules=[name for name, rank in ranks.items() if rank],
        rank_pattern=changed,
        alpha_pattern={name: config.lora_alpha * (rank / config.r) for name, rank in changed.items()},
    )
