"""The shapes of real models, for `--model random:NAME`."""

PREFIX = "random:"
# For counting calls, which hardly depend on the widths.
NARROW = "smollm2-narrow"

_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEAD_KEYS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def _shape(family: str, *sizes: int) -> dict[str, object]:
    named = dict(zip(_KEYS + _HEAD_KEYS, sizes, strict=True))
    return {"model_type": family, "tie_word_embeddings": True, "max_position_embeddings": 32768, **named}


SHAPES = {
    "smollm2-135m": _shape("llama", 49152, 576, 1536, 30, 9, 3, 64),
    NARROW: _shape("llama", 512, 36, 96, 30, 9, 3, 4),
    "qwen3-0.6b": _shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "llama3.2-1b": _shape("llama", 128256, 2048, 8192, 16, 32, 8, 64),
    "llama3.2-3b": _shape("llama", 128256, 3072, 8192, 28, 24, 8, 128),
    "llama3.1-8b": _shape("llama", 128256, 4096, 14336, 32, 32, 8, 128) | {"tie_word_embeddings": False},
    # For a device that is too slow for any real shape.
    "llama-4m": _shape("llama", 4096, 256, 704, 4, 4, 2, 64),
    # 1 GB in fp32, for `benchmarks.saving`.
    "llama-250m": _shape("llama", 32000, 1024, 2816, 19, 16, 4, 64),
    # 1.5 GB in bf16, for `benchmarks.loading`.
    "llama-0.75b": _shape("llama", 32000, 1536, 4096, 28, 12, 4, 128),
    # The proportions of Qwen3.5-0.8B and of Qwen3-30B-A3B, at about 150M parameters and with a smaller vocabulary.
    "qwen3.5-150m": _shape("qwen3_5_text", 49152, 640, 2048, 16, 4, 1, 256)
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "qwen3-moe-150m": _shape("qwen3_moe", 49152, 576, 1536, 10, 9, 3, 64)
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 208},
}


def rough_weights(name: str) -> int:
    """Of a dense model."""
    vocabulary, hidden, intermediate, layers, heads, key_heads, size = (SHAPES[name][key] for key in _KEYS + _HEAD_KEYS)
    embeddings = vocabulary * (1 if SHAPES[name]["tie_word_embeddings"] else 2)
    return hidden * (embeddings + layers * (3 * intermediate + 2 * size * (heads + key_heads)))
