"""A key is needless only if its value cannot change the result. This finds the values that can."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunefork._peers.ledger import Ledger, name_of

_STREAMING = (
    "here a split is read whole, and shuffled as a whole. For the first records of a large one, give data as "
    "owner/name:train[:N]"
)
_PACKING = (
    "there a batch counts packed rows, and here records. Multiply batch_size by the records in a row to keep the "
    "tokens of a step"
)
_TEMPLATE = "the model's own chat template is used. If this is another one, give a Jinja file as chat_template"
# Keys whose usual values ask for nothing. Each has the values that are needless, and why any other is unsupported.
_NEEDLESS_ONLY_AS: dict[str, tuple[tuple[Any, ...], str]] = {
    "dataset_streaming streaming": ((False,), _STREAMING),
    "packing sample_packing neat_packing": ((False,), _PACKING),
    "template chat_template": (("tokenizer_default",), _TEMPLATE),
    "eos_token special_tokens.eos_token eot_tokens": ((), "the chat template and the tokenizer decide the stop token"),
    "group_by_length": ((False,), "a step's records are drawn at random, whatever their length"),
    "auto_find_batch_size": ((False,), "a step always has batch_size records"),
    "assistant_only_loss": ((True,), "only replies are trained, and never the user's turns"),
    "disable_dropout": ((True,), "the model's own dropout is always off"),
    "average_tokens_across_devices": ((True,), "a loss is always the mean over the whole step"),
    "do_train": ((True,), "a run always trains; `tunefork eval` only evaluates"),
    "vllm_structured_outputs_regex vllm_guided_decoding_regex": ((), "rollouts are sampled without constraints"),
    "router_aux_loss_coef": ((), "it is not read from a trainer's config"),
    "top_p repetition_penalty": ((1,), "rollouts are sampled from the whole distribution"),
    "max_tool_calling_iterations": ((), "give max_turns, which also counts the last reply"),
    "data_seed": ((), "seed also decides the order of the records"),
}
_NULL_MATTERS = {"trl": ("max_completion_length", "max_grad_norm"), "llama-factory": ("enable_thinking",)}
# Switches that the keyword table lacks, and that do nothing when they are off. Any other may be on by default.
_IDLE_WHEN_OFF = re.compile(
    r"(log|eval|save)_.*|.*_offload(ing)?|do_predict|skip_memory_metrics"
    r"|use_(weighting|adaptive_entropy|transformers_.*|galore|apollo|badam|adam_mini|llama_pro|swanlab|comet|ray)"
    r"|prediction_loss_only|batch_eval_metrics|predict_with_generate|compute_accuracy|enable_jit_checkpoint"
    r"|ignore_data_skip|restore_callback_states_from_checkpoint|full_determinism|ignore_bias_buffers|debug"
    r"|cast_lm_head_to_fp32|mask_truncated_completions|entropy_coef|pissa_init|create_new_adapter|shift_attn"
    r"|upcast_layernorm|gptq|lora_bias"
)
_NAMED_AS_MIXTURE = re.compile(r"moe|mixtral|gpt-oss|\dx\d+b|-a\d+(\.\d+)?[bm]|deepseek-v[2-9]|llama-4", re.IGNORECASE)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "num_experts_per_tok")
_ON_EXPERTS = (
    "this model is a mixture of experts. Here its experts share the rank and its routers stay frozen, so the adapter "
    "is another one. For the attention alone, set targets to self_attn"
)


def reject_differences(ledger: Ledger) -> None:
    for names, (needless, reason) in _NEEDLESS_ONLY_AS.items():
        for key in ledger.keys(*names.split()):
            if ledger.values[key] not in (*needless, "", [], {}) and key in ledger.open_keys():
                ledger.unsupported[key] = reason
    for key in ledger.open_keys():
        # Here a null is not the default: it lifts a limit, or leaves the choice to each record.
        if ledger.values[key] is None and name_of(key) in _NULL_MATTERS.get(ledger.peer, ()):
            ledger.unsupported[key] = "null is not its default there, and tunefork has nothing like it"


def is_idle_when_off(name: str) -> bool:
    return bool(_IDLE_WHEN_OFF.fullmatch(name))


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
