"""Tiny random models of today's families, each in the class that its maker publishes."""

import torch
import transformers
from tiny import SHAPE, VOCABULARY, WINDOW, tiny_tokenizer

_TEXT = SHAPE | {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
_HEADS = {"head_dim": 8}
_SLIDING = {**_HEADS, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_TOP_2 = {"num_experts_per_tok": 2}
_EXPERTS = {**_TOP_2, "num_experts": 4, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {**_TOP_2, "num_local_experts": 4}
_ROUTED = {**_TOP_2, "n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_SHARED = {"shared_expert_intermediate_size": 16}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_PARTIAL_MROPE = {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 28, "patch_size": 14}
_QWEN_VIT = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}

# By model type: the published class, its text settings and, if it takes images, the rest of its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", {"sliding_window": WINDOW}),
    "qwen2": ("Qwen2ForCausalLM", {}),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 16}),
    "smollm3": ("SmolLM3ForCausalLM", {"no_rope_layers": [1, 0]}),
    "granite": ("GraniteForCausalLM", {"logits_scaling": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7}),
    "phi3": ("Phi3ForCausalLM", {}),
    "olmo3": ("Olmo3ForCausalLM", _SLIDING),
    "cohere2": ("Cohere2ForCausalLM", {"sliding_window": WINDOW, "layer_types": _SLIDING["layer_types"]}),
    "glm4": ("Glm4ForCausalLM", _HEADS),
    "gemma": ("GemmaForCausalLM", _HEADS),
    "gemma2": ("Gemma2ForCausalLM", {**_SLIDING, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("Gemma3ForCausalLM", {**_SLIDING, "query_pre_attn_scalar": 12}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "mixtral": ("MixtralForCausalLM", _LOCAL_EXPERTS),
    "qwen2_moe": ("Qwen2MoeForCausalLM", _EXPERTS | _SHARED),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _EXPERTS),
    "olmoe": ("OlmoeForCausalLM", {**_TOP_2, "num_experts": 4}),
    "granitemoe": ("GraniteMoeForCausalLM", _LOCAL_EXPERTS),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _ROUTED | _LATENT | {"first_k_dense_replace": 1, "num_key_value_heads": 4},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", _ROUTED | _HEADS | {"first_k_dense_replace": 1}),
    "gpt_oss": ("GptOssForCausalLM", _LOCAL_EXPERTS | _SLIDING | {"intermediate_size": 32}),
    "qwen3_next": ("Qwen3NextForCausalLM", _DELTA | _EXPERTS | _SHARED),
    "lfm2": ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    "lfm2_moe": ("Lfm2MoeForCausalLM", _EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1}),
    "granitemoehybrid": (
        "GraniteMoeHybridForCausalLM",
        _LOCAL_EXPERTS | _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "falcon_h1": ("FalconH1ForCausalLM", _HEADS | _MAMBA | {"mamba_d_ssm": 64}),
    "mamba2": ("Mamba2ForCausalLM", {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        _SLIDING,
        {"vision_config": _VIT | _PATCHES, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        _SLIDING | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
        {"vision_config": _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
    ),
    **{
        family: (
            f"{name}ForConditionalGeneration",
            {"model_type": "llama"},
            {"vision_config": _VIT | {"image_size": 28, "patch_size": 7}},
        )
        for family, name in (("idefics3", "Idefics3"), ("smolvlm", "SmolVLM"))
    },
    "mistral3": ("Mistral3ForConditionalGeneration", _HEADS, {"vision_config": _VIT | _PATCHES | _HEADS}),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        _HEADS | _MROPE,
        {"vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}},
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        _HEADS | _MROPE | _EXPERTS,
        {"vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}},
    ),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _DELTA | _PARTIAL_MROPE, {"vision_config": _QWEN_VIT}),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", _DELTA | _EXPERTS | _SHARED, {"vision_config": _QWEN_VIT}),
    "llama4": (
        "Llama4ForConditionalGeneration",
        _HEADS
        | {
            "num_local_experts": 4,
            "intermediate_size_mlp": 48,
            "attention_chunk_size": WINDOW,
            "no_rope_layers": [1, 0],
        },
        {
            "vision_config": _VIT
            | _PATCHES
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        },
    ),
}


def published_class(family):
    return getattr(transformers, FAMILIES[family][0])


def family_model(family, whole=None, **changes):
    """Weights are large, and norms and biases uneven, so that a fault shows. `whole` changes a multimodal config."""
    _, text, *multimodal = FAMILIES[family]
    text = _TEXT | text | changes
    config = transformers.AutoConfig.for_model(
        family, **({"text_config": text, **multimodal[0], **(whole or {})} if multimodal else text)
    )
    torch.manual_seed(0)
    model = published_class(family)(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model.eval()


def save_family(folder, family, dtype=torch.float32, **changes):
    family_model(family, **changes).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
