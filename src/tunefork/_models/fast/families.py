"""The model families whose layers are fused. To add one, read its layers and give it a row in `FAMILIES`.

A short check cannot show that a look-alike layer never clamps, so only what is listed is fused. In any other model,
only the linear layers and the experts are, with their LoRA.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from peft.tuners import lora
from torch import nn

from tunefork._kernels.pointwise import Activation
from tunefork._models.fast.projections import Norm, NormKind
from tunefork._models.nf4 import Nf4Linear

_LINEAR = (nn.Linear, Nf4Linear)
_LLAMA_MLP = "gate_proj", "up_proj", "down_proj"
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


@dataclass(frozen=True)
class Family:
    # Of the modules whose class name ends in RMSNorm. None leaves them alone.
    norm: NormKind | None = NormKind.LLAMA
    # The names of a gated MLP's gate, up and down layers. None leaves it alone.
    mlp: tuple[str, str, str] | None = _LLAMA_MLP
    # Whether the whole layer is Llama's, but for what `layers.py` reads off it: norms of the query and key heads, norms
    # after the attention and the MLP, a factor on the residual, no RoPE in some layers, and an MLP of any kind.
    is_whole: bool = False
    # The attention's window, where that is not its own `sliding_window`.
    window: Callable[[Any], int | None] = lambda attention: getattr(attention, "sliding_window", None)


def _window_in_config(attention: Any) -> int | None:
    return getattr(attention.config, "sliding_window", None)


# By the `model_type` of the text config.
FAMILIES = {
    **dict.fromkeys(
        ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_vl_text", "granite", "smollm3"), Family(is_whole=True)
    ),
    **dict.fromkeys(("mistral", "mixtral"), Family(is_whole=True, window=_window_in_config)),
    **dict.fromkeys(("gemma", "gemma3_text"), Family(NormKind.GEMMA, is_whole=True)),
    **dict.fromkeys(("gemma2", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), Family(NormKind.GEMMA)),
    **dict.fromkeys(("gemma4_text", "olmo3"), Family(NormKind.FP32)),
    **dict.fromkeys(("qwen2_moe", "olmoe", "deepseek_v3", "glm4_moe"), Family()),
    **dict.fromkeys(("lfm2", "lfm2_moe"), Family(mlp=("w1", "w3", "w2"))),
    **dict.fromkeys(("phi3", "glm4", "granitemoe", "granitemoehybrid", "falcon_h1", "mamba2"), Family(mlp=None)),
    "gpt_oss": Family(NormKind.FP32, mlp=None),
    "cohere2": Family(norm=None),
    "llama4_text": Family(norm=None),
}
_UNKNOWN = Family(norm=None, mlp=None)


def family_of(backbone: Any) -> Family:
    # Remote code may call itself by a known name.
    is_known = type(backbone).__module__.startswith("transformers.models.")
    return FAMILIES.get(backbone.config.get_text_config().model_type, _UNKNOWN) if is_known else _UNKNOWN


def is_projection(module: Any) -> bool:
    if type(module) is lora.Linear:
        is_lora_or_dora = all(module.use_dora[name] for name in module.lora_variant) and len(module.lora_A) == 1
        return is_lora_or_dora and not any(module.lora_bias.values()) and type(module.base_layer) in _LINEAR
    return type(module) in _LINEAR


def norm_of(family: Family, module: Any) -> Norm | None:
    if family.norm and type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
        return Norm(module, family.norm, getattr(module, "variance_epsilon", None) or module.eps)
    return None


def gated_mlp_of(family: Family, module: Any) -> tuple[list[nn.Module], Activation] | None:
    """Its gate, up and down layers, and its activation."""
    if not family.mlp or not type(module).__name__.endswith("MLP"):
        return None
    layers = [getattr(module, name) for name in family.mlp]
    own = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None) or nn.SiLU()
    activation = _ACTIVATIONS.get(type(own).__name__)
    return (layers, Activation(activation)) if activation and all(map(is_projection, layers)) else None
