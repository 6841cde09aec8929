"""A transformers model in llama.cpp's terms: its architecture, its sizes and its tensors."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from tunefork._core.errors import RefusedError
from tunefork._models.source import ModelSource
from tunefork._models.structure import text_only_name

_ARCH = gguf.MODEL_ARCH
_ARCHITECTURES = {
    "llama": _ARCH.LLAMA,
    "mistral": _ARCH.LLAMA,
    "smollm3": _ARCH.SMOLLM3,
    "qwen2": _ARCH.QWEN2,
    "qwen3": _ARCH.QWEN3,
    "qwen3_moe": _ARCH.QWEN3MOE,
    "gemma3_text": _ARCH.GEMMA3,
    "phi3": _ARCH.PHI3,
}
_FAMILIES = "Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE, Gemma 3, Phi-3 and SmolLM"
# These rotate neighbouring channels, where transformers pairs each with the one half a head away.
_INTERLEAVED = (_ARCH.LLAMA, _ARCH.SMOLLM3)
_ROPE_TYPES = {_ARCH.LLAMA: ("llama3",), _ARCH.PHI3: ("longrope",)}
# llama.cpp knows Gemma 3 27B by its depth, and scales its attention by another width.
_DEPTH_OF_GEMMA_27B = 62


class Architecture:
    def __init__(self, source: ModelSource, origin: Path) -> None:
        """Refuses a model that llama.cpp would compute in another way."""
        self.config = config = source.config.get_text_config()
        self._arch = _ARCHITECTURES.get(config.model_type)
        if problem := "it is a reward model" if source.is_reward_model else self._problem():
            raise RefusedError(
                f"This model cannot be written as GGUF: {problem}. llama.cpp's own converter may take it:\n"
                f"  tunefork export {shlex.quote(str(origin))} --out merged\n"
                "  python convert_hf_to_gguf.py merged --outfile model.gguf"
            )
        self.name = gguf.MODEL_ARCH_NAMES[self._arch]
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def context_length(self) -> int:
        """Only for Gemma does llama.cpp slide a window. For the others it is right as long as nothing leaves that."""
        window = getattr(self.config, "sliding_window", None)
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ["sliding_attention"])
        longest = self.config.max_position_embeddings
        return min(window, longest) if window and slides and self._arch != _ARCH.GEMMA3 else longest

    @property
    def short_context_length(self) -> int:
        """In a longer context, llama.cpp uses the long RoPE factors from the first token on."""
        is_long_rope = self._rope["rope_type"] == "longrope"
        return min(self.context_length, self._rope["original_max_position_embeddings"] if is_long_rope else 2**31)

    @property
    def _rope(self) -> dict[str, Any]:
        return self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    def _problem(self) -> str | None:
        config, arch = self.config, self._arch
        if arch is None:
            return f"its family is {config.model_type}, and tunefork writes {_FAMILIES}"
        if self._rope["rope_type"] not in ("default", "linear", "yarn", *_ROPE_TYPES.get(arch, ())):
            return f"its RoPE is of the type {self._rope['rope_type']}"
        usual: dict[str, Any] = (
            {"hidden_activation": "gelu_pytorch_tanh"} if arch == _ARCH.GEMMA3 else {"hidden_act": "silu"}
        )
        if arch == _ARCH.QWEN3MOE:
            usual |= {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1}
        if arch in (_ARCH.QWEN3, _ARCH.QWEN3MOE, _ARCH.GEMMA3):
            usual |= {"attention_bias": False, "use_bidirectional_attention": False}
        if arch == _ARCH.SMOLLM3:
            usual["no_rope_layers"] = [int((layer + 1) % 4 != 0) for layer in range(config.num_hidden_layers)]
        if arch == _ARCH.GEMMA3:
            kinds, period = ("sliding_attention", "full_attention"), self._period_of_full_layers
            usual["layer_types"] = [kinds[(layer + 1) % period == 0] for layer in range(config.num_hidden_layers)]
        unusual = (name for name, value in usual.items() if (getattr(config, name, value) or None) != (value or None))
        return next((f"llama.cpp has no place for its {name}" for name in unusual), None)

    @property
    def _period_of_full_layers(self) -> int:
        return [*self.config.layer_types, "full_attention"].index("full_attention") + 1

    def describe(self, writer: Any) -> None:
        config, rope = self.config, self._rope
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self.context_length)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(rope["rope_theta"])
        writer.add_rope_dimension_count(int(self._head_size * rope.get("partial_rotary_factor", 1)))
        self._describe_rope_scaling(writer)
        if self._arch == _ARCH.QWEN3MOE:
            writer.add_expert_count(config.num_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        if self._arch == _ARCH.PHI3:
            writer.add_sliding_window(0)
        if self._arch == _ARCH.GEMMA3:
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(self._period_of_full_layers)
            writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
            if config.final_logit_softcapping:
                writer.add_final_logit_softcapping(config.final_logit_softcapping)

    def _describe_rope_scaling(self, writer: Any) -> None:
        rope = self._rope
        kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
        if kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
        if kind in ("yarn", "longrope") or self._arch == _ARCH.PHI3:
            writer.add_rope_scaling_orig_ctx_len(original or self.config.max_position_embeddings)
        if kind == "longrope" and original:
            stretch = max(1, rope.get("factor") or self.config.max_position_embeddings / original)
            usual = math.sqrt(1 + math.log(stretch) / math.log(original))
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)

    def tensors(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        """Under llama.cpp's names. A tied head is left out."""
        names = gguf.get_tensor_name_map(self._arch, self.config.num_hidden_layers)
        yield from self._rope_factors(model)
        for long_name, weight in model.named_parameters():
            name = text_only_name(long_name)
            if not name.startswith(("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")):
                continue  # A multimodal model's projector.
            if name.endswith("experts.gate_up_proj"):
                halves = zip(("gate_proj", "up_proj"), weight.chunk(2, dim=1), strict=True)
                parts = {name.replace("gate_up_proj", f"{half}.weight"): values for half, values in halves}
            else:
                parts = {name + ".weight" * name.endswith("experts.down_proj"): self._converted(name, weight)}
            for each, values in parts.items():
                yield names.get_name(each, try_suffixes=(".weight", ".bias")), values.detach()

    def _converted(self, name: str, weight: Tensor) -> Tensor:
        config = self.config
        if self._arch in _INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            return weight.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)
        if self._arch != _ARCH.GEMMA3 or not name.endswith("norm.weight"):
            return weight
        is_27b = config.num_hidden_layers == _DEPTH_OF_GEMMA_27B
        assumed = config.hidden_size // config.num_attention_heads if is_27b else self._head_size
        # Gemma stores a norm's weight less 1. Where its scale of attention is not llama.cpp's, the queries make it up.
        return (weight.float() + 1) * (math.sqrt(assumed / config.query_pre_attn_scalar) if ".q_norm." in name else 1)

    def _rope_factors(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        """What each frequency is divided by."""
        rope = self._rope
        if rope["rope_type"] == "llama3":
            scaled = next(each for name, each in model.named_buffers() if name.endswith("rotary_emb.inv_freq"))
            plain = rope["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size)
            yield "rope_freqs.weight", plain / scaled.float()
        if rope["rope_type"] == "longrope":
            for reach in ("long", "short"):
                yield f"rope_factors_{reach}.weight", torch.tensor(rope[f"{reach}_factor"], dtype=torch.float32)
