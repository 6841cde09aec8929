"""Search for the longest record that one tunefork trains on the simulated accelerator, and print it as JSON."""

import gc
import json
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import tunefork

# Llama-3.1-8B's proportions. The vocabulary and the rank shrink with the width: otherwise the logits would set the
# peak, and sharding the adapter would pass for a gain of context parallelism.
_WIDTHS = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 16}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1}
_RANK = 1
_FIRST_STRIDE, _PRECISION = 1.1, 1.1
_SHORTEST, _LONGEST = 8, 2**17


def _save_model(folder: Path) -> None:
    core = Tokenizer(models.WordLevel({"</s>": 0, "<unk>": 1, "a": 2, "b": 3}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    config = LlamaConfig(**_WIDTHS, **_HEADS, max_position_embeddings=_LONGEST, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _settings(folder: Path, tokens: int, ranks: int) -> dict[str, Any]:
    """The optimizer's state is there only in the second step."""
    (data := folder / f"{tokens}.jsonl").write_text(json.dumps({"prompt": "a", "completion": " b" * (tokens - 2)}))
    mesh = {"nproc": ranks, "context_parallel": ranks} if ranks > 1 else {}
    own = {"model": folder / "model", "data": data, "out": folder / f"run-{tokens}"}
    return {**own, **mesh, "device": "sim", "steps": 2, "rank": _RANK}


def _trained(settings: dict[str, Any]) -> Any:
    """None if memory ran out."""
    gc.collect()  # The last run's modules refer to each other.
    torch.get_device_module("sim").reset_peak_memory_stats(0)
    try:
        return tunefork.sft(**settings)
    except tunefork.RunFailedError as error:
        if "out of memory" not in str(error):
            raise
    return None


def _limit_memory(folder: Path, ranks: int, memory: int) -> None:
    """First the devices are probed. A probe that lacks room is not remembered, and every try would repeat it."""
    for index in range(ranks):
        tunefork.sft(**_settings(folder, _SHORTEST, 1) | {"device": f"sim:{index}", "steps": 1, "overwrite": True})
    os.environ["TORCH_SIM_MEMORY"] = str(memory)  # For the ranks.
    torch.get_device_module("sim").set_memory_cap(memory)


def search(folder: Path, ranks: int, tokens: int) -> dict[str, Any]:
    """From the guess `tokens`, in growing strides until the outcome changes, and then by halves."""
    best, longest, too_long, stride = None, 0, math.inf, _FIRST_STRIDE
    while too_long > math.ceil(_PRECISION * longest):
        if not _SHORTEST <= tokens <= _LONGEST:
            sys.exit(f"The longest record is not between {_SHORTEST} and {_LONGEST:,} tokens. Choose another --memory.")
        if run := _trained(_settings(folder, tokens, ranks)):
            best, longest = run, tokens
        else:
            too_long = tokens
        is_bracketed = longest and too_long < math.inf
        tokens = round(math.sqrt(longest * too_long) if is_bracketed else longest * stride or too_long / stride)
        stride *= stride
    assert best
    gc.collect()
    plan = tunefork.sft(**_settings(folder, longest, ranks) | {"out": None}, dry_run=True)
    choices = best.info["choices"]
    return {
        "tokens": best.metrics[0]["tokens"],
        "too_long": too_long,
        "peak": max(line["peak_memory_bytes"] for line in best.metrics),
        "dry_run": plan["memory_bytes"]["total"],
        "savings": [x for x in ("recompute", "tile_mlps", "offload_activations") if choices.get(x, {}).get("value")],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        ranks, memory, guess = map(int, sys.argv[1:])
        _save_model(Path(scratch, "model"))
        _limit_memory(Path(scratch), ranks, memory)
        print(json.dumps(search(Path(scratch), ranks, guess)))
