"""A key is needless only if its value cannot change the result. This finds the values that can."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunefork._peers.ledger import Ledger, name_of

_NULL_MATTERS = {"trl": ("max_completion_length", "max_grad_norm"), "llama-factory": ("enable_thinking",)}
_ZERO_MATTERS = ("data_seed", "top_p", "max_tool_calling_iterations")
# Switches that the keyword table lacks, and that do nothing when they are off. Any other may be on by default.
_IDLE_WHEN_OFF = re.compile(
    r"(log|eval|save)_.*|.*_offload(ing)?|do_predict|skip_memory_metrics"
    r"|use_(weighting|adaptive_entropy|transformers_.*|galore|apollo|badam|adam_mini|llama_pro|swanlab|comet|ray)"
    r"|prediction_loss_only|batch_eval_metrics|predict_with_generate|compute_accuracy|enable_jit_checkpoint"
    r"|ignore_data_skip|restore_callback_states_from_checkpoint|full_determinism|ignore_bias_buffers|debug"
    r"|cast_lm_head_to_fp32|entropy_coef|pissa_init|create_new_adapter|shift_attn"
    r"|upcast_layernorm|gptq|lora_bias"
)
_NAMED_AS_MIXTURE = re.compile(r"moe|mixtral|gpt-oss|\dx\d+b|-a\d+(\.\d+)?[bm]|deepseek-v[2-9]|llama-4", re.IGNORECASE)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "num_experts_per_tok")
_ON_EXPERTS = (
    "this model is a mixture of experts. Here its experts share the rank and its routers stay frozen, so the adapter "
    "is another one. For the attention alone, set targets to self_attn"
)


def reject_meaningful_nulls(ledger: Ledger) -> None:
    for key in ledger.open_keys():
        # Here a null is not the default: it lifts a limit, or leaves the choice to each record.
        if ledger.values[key] is None and name_of(key) in _NULL_MATTERS.get(ledger.peer, ()):
            ledger.unsupported[key] = "null is not its default there, and tunefork has nothing like it"


def is_idle_when_off(name: str, is_in_table: bool) -> bool:
    return name not in _ZERO_MATTERS if is_in_table else bool(_IDLE_WHEN_OFF.fullmatch(name))


def reject_targets_on_experts(ledger: Ledger, *names: str) -> None:
    """For keys that adapt the MLPs. The peers adapt each expert at the full rank, or not at all."""
    model = str(ledger.get("model_name_or_path", "base_model", default=""))
    config = _config_of(model)
    if any(_expert_counts(config)) if config else _NAMED_AS_MIXTURE.search(model):
        ledger.reject(_ON_EXPERTS, *names)
        ledger.notes += [] if ledger.keys(*names) else [f"The default for targets cannot be followed: {_ON_EXPERTS}."]
    elif not config:
        ledger.notes.append("If the model is a mixture of experts, its experts share the rank here, and not there.")


def _config_of(model: str) -> dict[str, Any]:
    """Empty unless the model is on this machine: a migration downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, TypeError):
        path = Path(model, "config.json")
        cached = None if path.is_file() else try_to_load_from_cache(model, path.name)
        return dict(json.loads((Path(cached) if isinstance(cached, str) else path).read_bytes()))
    return {}


def _expert_counts(config: Mapping[str, Any]) -> Iterator[Any]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _expert_counts(value)
        elif key in _EXPERT_COUNTS:
            yield value
