"""The model families that tunefork writes as GGUF, and what sets each apart in llama.cpp."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from gguf import MODEL_ARCH, MODEL_TENSOR, TENSOR_NAMES, ExpertGatingFuncType
from torch import Tensor

from tunefork._models.structure import attention_widths, layer_configs

# Tensors under names that the gguf library can map, or under llama.cpp's own.
Tensors = Iterator[tuple[str, Tensor]]


def _unchanged(config: Any, name: str, weight: Tensor) -> Tensors:
    yield name, weight


@dataclass(frozen=True)
class Family:
    arch: MODEL_ARCH
    # The settings that llama.cpp takes for granted.
    assumes: Mapping[str, Any] = field(default_factory=dict)
    # Writes the settings that only this family has.
    describe: Callable[[Any, Any], None] = lambda config, writer: None
    convert: Callable[[Any, str, Tensor], Tensors] = _unchanged
    # llama.cpp rotates neighbouring channels, where transformers pairs each with the one half a head away.
    is_interleaved: bool = False
    # llama.cpp takes a divisor for each RoPE frequency, and so any scaling.
    takes_rope_factors: bool = False
    slides_window: bool = False
    # llama.cpp knows a layer without attention by its having no key heads.
    marks_recurrent_layers: bool = False


def period_of_full_layers(config: Any) -> int:
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _periodic(config: Any, other: str) -> dict[str, list[str]]:
    period = period_of_full_layers(config)
    kinds = [other if (layer + 1) % period else "full_attention" for layer in range(config.num_hidden_layers)]
    return {"layer_types": kinds}


def _in_layer(name: str, tensor: MODEL_TENSOR, suffix: str) -> str:
    return TENSOR_NAMES[tensor].format(bid=name.split(".")[2]) + suffix


def _describe_window(config: Any, writer: Any) -> None:
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(period_of_full_layers(config))


# Granite


def _describe_granite(config: Any, writer: Any) -> None:
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    # For Granite, this key switches RoPE on.
    writer.add_rope_scaling_finetuned(getattr(config, "position_embedding_type", "rope") == "rope")
    if "linear_attention" in getattr(config, "layer_types", ()):
        writer.add_ssm_conv_kernel(config.mamba_d_conv)
        writer.add_ssm_state_size(config.mamba_d_state)
        writer.add_ssm_group_count(config.mamba_n_groups)
        writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)
        writer.add_ssm_time_step_rank(config.mamba_n_heads)


def _convert_granite(config: Any, name: str, weight: Tensor) -> Tensors:
    layer, is_shared_mlp, part = name.partition(".shared_mlp.")
    mlp = f"{layer}.mlp.shared_expert" if getattr(config, "num_local_experts", 0) else f"{layer}.mlp"
    if part == "input_linear.weight":
        yield from zip((f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"), weight.chunk(2), strict=True)
    elif is_shared_mlp:
        yield f"{mlp}.down_proj.weight", weight
    elif name.endswith(("mamba.A_log", "mamba.D")):
        yield name, (-weight.float().exp() if name.endswith("A_log") else weight)[:, None]
    elif name.endswith("mamba.norm.weight"):
        yield name, weight.view(config.mamba_n_groups, -1)
    else:
        yield name, weight


def _granite(config: Any) -> Family:
    """Granite 4's class also holds models without Mamba layers, and models without experts."""
    arch = MODEL_ARCH.GRANITE_MOE if getattr(config, "num_local_experts", 0) else MODEL_ARCH.GRANITE
    family = Family(arch, {}, _describe_granite, _convert_granite, is_interleaved=True, takes_rope_factors=True)
    if "linear_attention" not in getattr(config, "layer_types", ()):
        return family
    assumes = {"mamba_expand": 2, "mamba_proj_bias": False, "time_step_limit": [0.0, math.inf]}
    return replace(family, arch=MODEL_ARCH.GRANITE_HYBRID, assumes=assumes, marks_recurrent_layers=True)


# Gemma

_GEMMA = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
# llama.cpp knows the 27B models by their depth, and scales their attention by another width.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3_text": 62}
# For Gemma 2, llama.cpp always caps. This cap is too high to matter.
_NO_CAP = 1e5


def _convert_gemma(config: Any, name: str, weight: Tensor) -> Tensors:
    """Gemma stores a norm's weight less 1. Where its scale of attention is not llama.cpp's, the queries make it up."""
    weight = weight.float() + 1 if name.endswith("norm.weight") else weight
    if (".q_proj." if config.model_type == "gemma2" else ".q_norm.") in name:
        is_27b = config.num_hidden_layers == _DEPTH_OF_27B[config.model_type]
        assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        weight = weight.float() * math.sqrt(assumed / config.query_pre_attn_scalar)
    yield name, weight


def _describe_gemma2(config: Any, writer: Any) -> None:
    _describe_window(config, writer)
    writer.add_attn_logit_softcapping(config.attn_logit_softcapping or _NO_CAP)
    writer.add_final_logit_softcapping(config.final_logit_softcapping or _NO_CAP)


def _describe_gemma3(config: Any, writer: Any) -> None:
    _describe_window(config, writer)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _early_gemma(config: Any, arch: MODEL_ARCH, describe: Callable[[Any, Any], None]) -> Family:
    assumes = _GEMMA | {"use_bidirectional_attention": False} | _periodic(config, "sliding_attention")
    return Family(arch, assumes, describe, _convert_gemma, slides_window=True)


def _describe_gemma4(config: Any, writer: Any) -> None:
    is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
    head_size = attention_widths(layer_configs(config)[is_sliding.index(any(is_sliding))])[2]
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern(is_sliding)
    writer.add_key_length_swa(head_size)
    writer.add_value_length_swa(head_size)
    writer.add_rope_dimension_count_swa(head_size)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _convert_gemma4(config: Any, name: str, weight: Tensor) -> Tensors:
    if name.endswith("router.scale"):
        name = _in_layer(name, MODEL_TENSOR.FFN_GATE_INP, ".scale")
    elif name.endswith("router.per_expert_scale"):
        name = _in_layer(name, MODEL_TENSOR.FFN_DOWN_EXP, ".scale")
    elif name.endswith("experts.gate_up_proj"):
        name = _in_layer(name, MODEL_TENSOR.FFN_GATE_UP_EXP, ".weight")
    yield name, weight


# Qwen3.5


def _describe_qwen3_5(config: Any, writer: Any) -> None:
    writer.add_full_attention_interval(period_of_full_layers(config))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    # Text has the same position on all three axes, which take the frequencies in turn.
    frequencies = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)) // 2
    writer.add_rope_dimension_sections([*(len(range(axis, frequencies, 3)) for axis in range(3)), 0])


def _convert_qwen3_5(config: Any, name: str, weight: Tensor) -> Tensors:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def dealt(values: Tensor) -> Tensor:
        """transformers keeps a key head's value heads together. llama.cpp deals them out to the key heads in turn."""
        return values.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    part = name.partition(".linear_attn.")[2].partition(".")[0]
    if part in ("in_proj_qkv", "conv1d"):
        keys_end = 2 * key_heads * config.linear_key_head_dim
        weight = torch.cat([weight[:keys_end], dealt(weight[keys_end:])])
    elif part == "out_proj":
        weight = dealt(weight.T).T
    elif part and part != "norm":
        weight = dealt(-weight.float().exp() if part == "A_log" else weight)
    elif not part and name.endswith("norm.weight"):
        weight = weight.float() + 1
    yield name, weight


def _qwen3_5(config: Any, arch: MODEL_ARCH) -> Family:
    assumes = {"attention_bias": False, "linear_value_head_dim": config.linear_key_head_dim}
    return Family(arch, assumes | _periodic(config, "linear_attention"), _describe_qwen3_5, _convert_qwen3_5)


# LFM2


def _describe_lfm2(config: Any, writer: Any) -> None:
    writer.add_shortconv_l_cache(config.conv_L_cache)
    if config.model_type == "lfm2_moe":
        writer.add_leading_dense_block_count(config.num_dense_layers)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)


def _lfm2(arch: MODEL_ARCH) -> Family:
    assumes = {"conv_bias": False, "use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1}
    return Family(arch, assumes, _describe_lfm2, marks_recurrent_layers=True)


# gpt-oss


def _convert_gpt_oss(config: Any, name: str, weight: Tensor) -> Tensors:
    """The experts are stored transposed, and the columns of the gate and of the up projection alternate."""
    layer, is_expert, part = name.partition(".experts.")
    if not is_expert:
        yield name, weight
        return
    weight, suffix = (weight, "bias") if part.endswith("_bias") else (weight.mT, "weight")
    if part.startswith("gate_up_proj"):
        yield f"{layer}.experts.gate_proj.{suffix}", weight[:, ::2]
        yield f"{layer}.experts.up_proj.{suffix}", weight[:, 1::2]
    else:
        yield f"{layer}.experts.down_proj.{suffix}", weight


def _gpt_oss(config: Any) -> Family:
    assumes = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True, "tie_word_embeddings": False}
    layers = _periodic(config, "sliding_attention")
    return Family(MODEL_ARCH.GPT_OSS, assumes | layers, _describe_window, _convert_gpt_oss, slides_window=True)


def _smollm3(config: Any) -> Family:
    every_fourth = [int((layer + 1) % 4 != 0) for layer in range(config.num_hidden_layers)]
    return Family(MODEL_ARCH.SMOLLM3, {"no_rope_layers": every_fourth}, is_interleaved=True)


_LLAMA = Family(MODEL_ARCH.LLAMA, is_interleaved=True, takes_rope_factors=True)
_QWEN3_MOE = {"attention_bias": False, "norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}

# By the model type of the text decoder.
FAMILIES: dict[str, Callable[[Any], Family]] = {
    "llama": lambda _: _LLAMA,
    "mistral": lambda _: _LLAMA,
    "mixtral": lambda _: _LLAMA,
    "smollm3": _smollm3,
    "phi3": lambda _: Family(MODEL_ARCH.PHI3, describe=lambda _, writer: writer.add_sliding_window(0)),
    "qwen2": lambda _: Family(MODEL_ARCH.QWEN2),
    "qwen3": lambda _: Family(MODEL_ARCH.QWEN3, {"attention_bias": False}),
    "qwen3_moe": lambda _: Family(MODEL_ARCH.QWEN3MOE, _QWEN3_MOE),
    "qwen3_5_text": lambda config: _qwen3_5(config, MODEL_ARCH.QWEN35),
    "qwen3_5_moe_text": lambda config: _qwen3_5(config, MODEL_ARCH.QWEN35MOE),
    "granite": _granite,
    "granitemoe": _granite,
    "granitemoeshared": _granite,
    "granitemoehybrid": _granite,
    "gemma2": lambda config: _early_gemma(config, MODEL_ARCH.GEMMA2, _describe_gemma2),
    "gemma3_text": lambda config: _early_gemma(config, MODEL_ARCH.GEMMA3, _describe_gemma3),
    "gemma4_text": lambda _: Family(
        MODEL_ARCH.GEMMA4, _GEMMA, _describe_gemma4, _convert_gemma4, takes_rope_factors=True, slides_window=True
    ),
    "lfm2": lambda _: _lfm2(MODEL_ARCH.LFM2),
    "lfm2_moe": lambda _: _lfm2(MODEL_ARCH.LFM2MOE),
    "gpt_oss": _gpt_oss,
}
