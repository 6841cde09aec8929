"""The config of the model that training steps are tried on: a small Llama, or a real one cut to a layer or two."""

import json
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from tunefork._checks.supervisor import Subject
from tunefork._core.errors import RefusedError
from tunefork._kernels.candidates import Widths
from tunefork._models.location import open_base_of, refusing_unreadable
from tunefork._models.repository import open_repository
from tunefork._models.structure import experts_per_token, layer_configs
from tunefork._runs.folder import MODEL_FOLDER, holds_run

# Every token goes to both of two experts. With a choice, rounding would flip some, and look like a fault.
_EXPERTS = {
    "num_experts": 2,
    "num_local_experts": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}


def find_base(model: str) -> str:
    """The hub name or folder that has the config, where `model` may also be a run or an adapter."""
    path = Path(model).expanduser()
    name = str(path / MODEL_FOLDER if holds_run(path) else path) if model and path.exists() else model
    with refusing_unreadable(name):
        adapter = open_repository(name).file("adapter_config.json")
        return open_base_of(name, json.loads(adapter.read_bytes())).name if adapter else name


def read_config(base: str, trust_remote_code: bool) -> Any:
    """Of the text decoder alone, where that is a model in its own right."""
    with refusing_unreadable(base):
        whole = AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    for config in () if whole.is_encoder_decoder else (whole.get_text_config(), whole):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
            return config
    raise RefusedError(f"{base} is a {whole.model_type} model. --model takes a causal language model.")


def widths_of(config: Any) -> Widths:
    # Where the layers differ, the one with the largest heads.
    text = max(layer_configs(config), key=lambda layer: getattr(layer, "head_dim", None) or 0)

    def size(name: str, otherwise: int) -> int:
        given = getattr(text, name, None)
        return given if isinstance(given, int) and given > 0 else otherwise

    hidden = size("hidden_size", Widths.hidden)
    heads = size("num_attention_heads", max(1, hidden // Widths.head_size))
    head_size = size("head_dim", hidden // heads)
    key_size = size("qk_nope_head_dim", 0) + size("qk_rope_head_dim", 0) or head_size
    intermediate = size("intermediate_size", 4 * hidden)
    experts = size("num_experts", size("num_local_experts", size("n_routed_experts", 0)))
    return Widths(
        hidden=hidden,
        intermediate=intermediate,
        heads=heads,
        key_heads=size("num_key_value_heads", heads),
        head_size=head_size,
        vocabulary=size("vocab_size", Widths.vocabulary),
        has_narrow_values=size("v_head_dim", key_size) != key_size,
        experts=experts,
        experts_per_token=experts_per_token(config) if experts else 0,
        expert_intermediate=size("moe_intermediate_size", intermediate) if experts else 0,
    )


def step_config(subject: Subject) -> Any:
    widths = subject.widths
    if subject.model is None:
        config = AutoConfig.for_model(
            "llama",
            hidden_size=widths.hidden,
            intermediate_size=widths.intermediate,
            num_attention_heads=widths.heads,
            num_key_value_heads=widths.key_heads,
            head_dim=widths.head_size,
            vocab_size=widths.vocabulary,
            num_hidden_layers=2,
            tie_word_embeddings=True,
        )
    else:
        config = read_config(subject.model, subject.trust_remote_code)
        _cut(config.get_text_config())
    # With the usual smaller weights attention is nearly uniform, and a fault in it hardly shows.
    config.get_text_config().initializer_range = widths.hidden**-0.5
    return config


def _cut(config: Any) -> None:
    """Keep the first layer, and the first of another kind if there is one."""
    depth = config.num_hidden_layers
    kinds = list(getattr(config, "layer_types", None) or [None])
    kept = [kinds.index(kind) for kind in dict.fromkeys(kinds)][:2]
    if len(kept) == 1 and depth > 1 and getattr(config, "first_k_dense_replace", 0):
        kept.append(min(config.first_k_dense_replace, depth - 1))
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == depth and name != "architectures" and "token" not in name:
            setattr(config, name, [value[layer] for layer in kept])
    config.num_hidden_layers = len(kept)
    for name, value in _EXPERTS.items():
        if getattr(config, name, None):
            setattr(config, name, value)
