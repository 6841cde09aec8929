"""The commands that serve a merged model or an adapter, with all that an engine would otherwise choose for itself."""

import json
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tunefork._devices import Precision
from tunefork._export.usage import Usage
from tunefork._models.source import vllm_context_options

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# The values that vLLM's --max-lora-rank takes, from the default up.
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
# By the setting in adapter_config.json.
_NOT_IN_VLLM = {
    "use_dora": "it is DoRA",
    "trainable_token_indices": "it has trained token rows",
    "modules_to_save": "it has whole trained modules",
    "lora_bias": "it has trained biases",
    "layer_replication": "it repeats layers",
}
_MERGE_INSTEAD = "Leave out --format adapter for a merged model, which it serves."


def served_name(out: Path) -> str:
    return re.sub(r"[^a-z0-9]+", "-", out.name.lower()).strip("-") or "model"


def merged_serving(out: Path, precision: Precision, usage: Usage, is_reward_model: bool) -> dict[str, list[str]]:
    """vLLM would cast fp32 weights to half precision, unless it is told their dtype."""
    common = [str(out), "--dtype", _DTYPES[precision.name], *["--trust-remote-code"] * usage.source.trust_remote_code]
    commands = [] if is_reward_model else [shlex.join(["transformers", "serve", *common])]
    if problem := usage.long_rope_problem:
        return {"serve": commands, "notes": [f"vLLM cannot serve this model as it was trained: {problem}."]}
    vllm = ["vllm", "serve", *common, *["--runner", "pooling"] * is_reward_model, *_context_options(usage)]
    return {"serve": [shlex.join(vllm), *commands], "notes": _notes_on_tools(usage)}


def adapter_serving(folder: Path, out: Path, precision: Precision, usage: Usage) -> dict[str, list[str]]:
    """`folder` holds the adapter, and is to become `out`. The `precision` is the narrowest that keeps its effect."""
    config = json.loads((folder / "adapter_config.json").read_bytes())
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    if problem := _adapter_problem(config, rank):
        return {"serve": [], "notes": [f"vLLM cannot serve this adapter: {problem}. {_MERGE_INSTEAD}"]}
    if problem := usage.long_rope_problem:
        return {"serve": [], "notes": [f"vLLM cannot serve this adapter as it was trained: {problem}."]}
    command = ["vllm", "serve", config["base_model_name_or_path"]]
    command += ["--revision", config["revision"]] if config.get("revision") else []
    command += ["--dtype", _DTYPES[precision.name], *["--trust-remote-code"] * usage.source.trust_remote_code]
    command += ["--enable-lora", "--max-lora-rank", str(min(each for each in _LORA_RANKS if each >= rank))]
    # Otherwise the tokenizer, the chat template and the stop tokens would be the base's.
    command += ["--lora-modules", f"{served_name(out)}={out}", "--tokenizer", str(out), "--generation-config", str(out)]
    if isinstance(usage.source.tokenizer.chat_template, str):
        command += ["--chat-template", str(out / "chat_template.jinja")]
    command += vllm_context_options(usage.source)
    notes = [
        f"Ask for the model {served_name(out)!r}, since the base's name gives the base alone.",
        *_notes_on_tools(usage),
    ]
    if precision.name == "fp32":
        notes.append(f"This adapter needs fp32, in which vLLM applies adapters only on a CPU. {_MERGE_INSTEAD}")
    return {"serve": [shlex.join([*command, *_context_options(usage)])], "notes": notes}


def _notes_on_tools(usage: Usage) -> list[str]:
    note = (
        "For tool calls, vLLM also needs --enable-auto-tool-choice, and the --tool-call-parser of the model's family."
    )
    return [note] if usage.prompts.tools else []


def _adapter_problem(config: dict[str, Any], rank: int) -> str | None:
    if config.get("task_type") in ("SEQ_CLS", "FEATURE_EXTRACTION"):
        return "it is a reward model's, or that of another model that writes no text"
    if config.get("bias", "none") != "none":
        return _NOT_IN_VLLM["lora_bias"]
    if rank > _LORA_RANKS[-1]:
        return f"its rank is over {_LORA_RANKS[-1]}"
    if config.get("target_parameters"):
        return "it adapts experts, which vLLM does only for some families"
    return next((problem for name, problem in _NOT_IN_VLLM.items() if config.get(name)), None)


def _context_options(usage: Usage) -> list[str]:
    """With a longer context, vLLM would use LongRoPE's long factors for every prompt."""
    is_short = usage.long_rope_threshold and not usage.needs_long_factors
    return ["--max-model-len", str(usage.long_rope_threshold)] if is_short else []


def show_in_replies(folder: Path, tokens: Collection[str]) -> None:
    """Makes special tokens of a saved tokenizer ordinary added ones, since servers drop special ones from a reply."""
    if not tokens:
        return
    for name in ("tokenizer.json", "tokenizer_config.json"):
        if not (path := folder / name).is_file():
            continue
        stored = json.loads(path.read_bytes())
        for added in (*stored.get("added_tokens", ()), *stored.get("added_tokens_decoder", {}).values()):
            added["special"] &= added["content"] not in tokens
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(stored.get(key), list):
                stored[key] = [each for each in stored[key] if each not in tokens]
        # A token with a role is made special again when it is loaded.
        stored |= {key: None for key in ("sep_token", "cls_token", "mask_token") if stored.get(key) in list(tokens)}
        path.write_text(json.dumps(stored, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
