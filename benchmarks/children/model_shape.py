"""Print the `ModelShape` of a model, with its adapter if a folder is given, as JSON. No weight is loaded."""

import json
import math
import sys
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from benchmarks.flops import ModelShape


def model_shape(name: str, adapter: Path | None) -> ModelShape:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    layers = [module for module in model.modules() if module is not head and not isinstance(module, torch.nn.Embedding)]
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return ModelShape(
        layer_weights=sum(_met_by_a_token(weight, config) for layer in layers for weight in layer.parameters(False)),
        adapter_weights=_stored_weights(adapter / "adapter_model.safetensors") if adapter else 0,
        head_weights=head.weight.numel(),
        attention_width=config.num_attention_heads * head_size,
        windows=_windows(config),
    )


def _met_by_a_token(weight: torch.Tensor, config: PreTrainedConfig) -> int:
    if weight.ndim == 3:  # A stack of experts, or a convolution, which counts as nothing.
        return weight[0].numel() * getattr(config, "num_experts_per_tok", 0)
    return weight.numel() if weight.ndim == 2 else 0


def _stored_weights(path: Path) -> int:
    with safe_open(path, "pt") as file:
        names = file.keys()
        return sum(math.prod(file.get_slice(name).get_shape()) for name in names)


def _windows(config: PreTrainedConfig) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    by_type = {"full_attention": None, "sliding_attention": window}
    if types := getattr(config, "layer_types", None):
        return [by_type[kind] for kind in types if kind in by_type]
    return [window] * config.num_hidden_layers


if __name__ == "__main__":
    print(json.dumps(asdict(model_shape(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else None))))
