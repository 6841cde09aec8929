"""A transformers model in llama.cpp's terms: its sizes and its tensors. `families.py` has what differs by family."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import gguf
import numpy as np
from torch import Tensor

from tunefork._core.errors import RefusedError
from tunefork._export.gguf.families import FAMILIES, Tensors
from tunefork._export.gguf.rope import Rope
from tunefork._export.measuring import largest_inputs
from tunefork._models.structure import attention_widths, experts_per_token, layer_configs

_TYPES = gguf.GGMLQuantizationType
# From the names that transformers has in memory to those that the gguf library knows.
_RENAMES = {
    r"(?<=\d)\.(block_sparse_moe\.|feed_forward\.)?experts\.": ".mlp.experts.",
    r"\.block_sparse_moe\.router\.": ".mlp.gate.",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.(expert_bias)$": r".\1.bias",
    r"\.(sinks|layer_scalar|experts\.down_proj)$": r".\1.weight",
}
# llama.cpp computes with these only in fp32, or they are too small to be worth rounding.
_IN_FP32 = re.compile(r"ffn_gate_inp|norm\.weight$|conv1d|shortconv\.conv|\.ssm_[ad]$|\.bias$")
# llama.cpp rounds the input of an f16 matrix to f16, which ends at 65,504. This leaves room for other prompts.
_MAX_INPUT_IN_F16 = 8192


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType


def family_problem(config: Any) -> str | None:
    """Why tunefork cannot write this text decoder so that llama.cpp computes it as transformers does."""
    if config.model_type not in FAMILIES:
        return f"its family is {config.model_type}"
    family = FAMILIES[config.model_type](config)
    if not (rope := Rope(config, 2, family, is_long=False)).is_known:
        return f"its RoPE is of the type {rope.kind}"
    for name, usual in {"hidden_act": "silu", **family.assumes}.items():
        own = getattr(config, name, usual)
        if ((list(own) if isinstance(own, tuple) else own) or None) != (usual or None):
            return f"llama.cpp has no place for its {name}"
    return None


class Architecture:
    """For a config that has no `family_problem`."""

    def __init__(self, config: Any, needs_long_factors: bool) -> None:
        self._config, self._family = config, FAMILIES[config.model_type](config)
        self._widths = [attention_widths(each) for each in layer_configs(config)]
        self._kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(self._widths)
        self._head_size = self._widths[self._kinds.index("full_attention") if "full_attention" in self._kinds else 0][2]
        self._rope = Rope(config, self._head_size, self._family, needs_long_factors)
        self.name, self.server_options = gguf.MODEL_ARCH_NAMES[self._family.arch], self._rope.server_options
        self._names = gguf.get_tensor_name_map(self._family.arch, config.num_hidden_layers)
        self._model: Any = None
        self._overflowing: set[str] = set()

    @property
    def window(self) -> int | None:
        """A sliding window that llama.cpp lacks for this family. It is right as long as nothing leaves the window."""
        slides = "sliding_attention" in (getattr(self._config, "layer_types", None) or ["sliding_attention"])
        return getattr(self._config, "sliding_window", None) if slides and not self._family.slides_window else None

    def of(self, model: Any, ids: list[int]) -> Self:
        """With the weights, which load after the refusals. The `ids` of a prompt show which matrices need fp32."""
        self._model, inputs = model, largest_inputs(model, ids)
        large = [(name, weight) for name, weight in _text_weights(model) if inputs.get(name, 0) > _MAX_INPUT_IN_F16]
        self._overflowing = {stored for each in large for stored, _ in self._converted(*each)}
        return self

    def describe(self, writer: Any) -> None:
        config = self._config
        writer.add_vocab_size(self._model.get_input_embeddings().weight.shape[0])
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        key_heads = [
            0 if self._family.marks_recurrent_layers and kind != "full_attention" else heads
            for kind, (_, heads, _) in zip(self._kinds, self._widths, strict=True)
        ]
        writer.add_head_count_kv(_one_if_equal(key_heads))
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", None) or config.norm_eps)
        self._describe_mlps(writer)
        self._rope.describe(writer)
        self._family.describe(config, writer)

    def _describe_mlps(self, writer: Any) -> None:
        """From the tensors, since each family has its own names and formulas for these widths."""
        shapes = [(name.split(".")[-2], tensor.shape) for name, tensor in self._tensors() if name.endswith(".weight")]
        dense, experts, shared = (
            [shape for name, shape in shapes if name == f"ffn_down{kind}"] for kind in ("", "_exps", "_shexp")
        )
        writer.add_feed_forward_length(_one_if_equal([shape[-1] for shape in dense or experts]))
        if experts:
            writer.add_expert_count(experts[0][0])
            writer.add_expert_used_count(experts_per_token(self._config))
            writer.add_expert_feed_forward_length(experts[0][-1])
        if shared:
            writer.add_expert_shared_feed_forward_length(shared[0][-1])

    def listing(self, kind: str) -> list[StoredTensor]:
        return [StoredTensor(name, tuple(each.shape), self._type(name, each, kind)) for name, each in self._tensors()]

    def values(self, kind: str) -> Iterator[np.ndarray]:
        """In the order of the `listing`, converted one at a time."""
        for name, tensor in self._tensors():
            yield gguf.quantize(tensor.float().contiguous().numpy(), self._type(name, tensor, kind))

    def _type(self, name: str, tensor: Tensor, kind: str) -> gguf.GGMLQuantizationType:
        if tensor.ndim == 1 or _IN_FP32.search(name) or name in self._overflowing:
            return _TYPES.F32
        asked = _TYPES[kind.upper()]
        return _TYPES.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[asked][0] else asked

    def _tensors(self) -> Tensors:
        """Under llama.cpp's names."""
        yield from self._rope.tensors()
        for own_name, weight in _text_weights(self._model):
            yield from self._converted(own_name, weight)

    def _converted(self, own_name: str, weight: Tensor) -> Tensors:
        for name, values in self._family.convert(self._config, own_name, weight.detach()):
            for part, tensor in self._in_common_form(name, values):
                is_named = part.startswith("blk.")
                if not (stored := part if is_named else self._names.get_name(part, try_suffixes=(".weight", ".bias"))):
                    raise RefusedError(
                        f"This model cannot be written as GGUF: llama.cpp has no place for its {own_name}. "
                        "Export it with --format transformers."
                    )
                yield stored, tensor

    def _in_common_form(self, name: str, weight: Tensor) -> Tensors:
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith("experts.gate_up_proj"):
            halves = (name.replace("gate_up_proj", f"{half}_proj.weight") for half in ("gate", "up"))
            yield from zip(halves, weight.chunk(2, dim=1), strict=True)
        elif self._family.is_interleaved and (".q_proj." in name or ".k_proj." in name):
            yield name, weight.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)
        else:
            yield name, weight.squeeze(1) if name.endswith(("conv1d.weight", "conv.weight")) else weight


def _text_weights(model: Any) -> Tensors:
    """A tied head is left out, and so are a multimodal model's towers."""
    yield from model.get_decoder().state_dict(prefix="model.").items()
    head = model.get_output_embeddings()
    if head.weight is not model.get_input_embeddings().weight:
        yield from head.state_dict(prefix="lm_head.").items()


def _one_if_equal(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer
