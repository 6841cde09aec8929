"""Finding the parts of a transformers model, with or without a peft model around it."""

from typing import Any, NamedTuple

from peft import PeftModel
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from tunefork._core.heads import Head
from tunefork._models.source import is_multimodal


def language_model_of(model: Any) -> Any:
    """The transformers model, with any adapter layers in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def backbone_of(model: Any) -> Any:
    """The text decoder without its head: the innermost transformers model that holds the token embedding."""
    embedding = model.get_input_embeddings()
    return [each for each in model.modules() if isinstance(each, PreTrainedModel) and embedding in each.modules()][-1]


def tower_names(model: Any) -> list[str]:
    """The vision and audio encoders of a multimodal model, which no text reaches."""
    if not is_multimodal(model.config):
        return []
    backbone = backbone_of(model)
    names: list[str] = []
    inside = set(backbone.modules())
    for name, module in model.named_modules():
        is_apart = isinstance(module, PreTrainedModel) and module not in inside and backbone not in module.modules()
        if is_apart and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return names


def vision_modules(model: Any) -> dict[str, nn.Module]:
    """By name, all that only images reach: the tower and the projector, and what is inside them."""
    if not is_multimodal(model.config):
        return {}
    model = language_model_of(model)
    backbone = backbone_of(model)
    heads = (each for each in (model.get_output_embeddings(), getattr(model, "score", None)) if each is not None)
    for_text = {*backbone.modules(), *(each for head in heads for each in head.modules())}
    around = {each for each in (model, model.base_model) if backbone in each.modules()}
    for_text |= around
    return {name: module for name, module in model.named_modules() if module not in for_text}


def vision_weights(model: Any) -> list[nn.Parameter]:
    return [weight for module in vision_modules(model).values() for weight in module.parameters(recurse=False)]


def vision_layers(model: Any) -> dict[str, list[str]]:
    """The names of the linear layers of the `tower` and of the `projector`, which Qwen keeps inside its tower."""
    towers = tuple(f"{name}." for name in tower_names(model))
    names = [name for name, module in vision_modules(model).items() if _is_linear(module)]
    projector = [name for name in names if "merger" in name or not name.startswith(towers)]
    # SigLIP's pooling head is never called.
    return {"projector": projector, "tower": [name for name in names if name not in projector and ".head." not in name]}


def text_only_name(name: str) -> str:
    """What a multimodal model's module or weight is called in the class that holds its text decoder alone."""
    return name.replace("text_model." if "model.text_model." in name else "language_model.", "", 1)


def has_score_head(model: Any) -> bool:
    """A reward model has a `score` layer in place of a language model's head. True also of a model with a `Head`."""
    return model.get_output_embeddings() is None


class Reader(NamedTuple):
    """What loading leaves on a model with a `Head`, as its attribute `tunefork_reader`."""

    head: Head
    # The token after which a pair's second text has a type of its own. None where all tokens have one type.
    separator: int | None


def reader_of(model: Any) -> Reader | None:
    return getattr(language_model_of(model), "tunefork_reader", None)


def head_modules(model: Any) -> dict[str, nn.Module]:
    """By name, what a classifier has after its last layer, which always trains whole and in fp32."""
    model, reader = language_model_of(model), reader_of(model)
    if not reader or reader.head.kind == "vector":
        return {}
    pooler = getattr(model.base_model, "pooler", None)
    found = {f"{model.base_model_prefix}.pooler": pooler} if pooler is not None else {}
    own = ((name, each) for name, each in model.named_children() if each is not model.base_model)
    return found | {name: each for name, each in own if any(True for _ in each.parameters())}


def decoder_layers(model: Any) -> list[nn.Module]:
    """What gradient checkpointing recomputes and FSDP gathers, one at a time."""
    return [module for module in backbone_of(model).modules() if isinstance(module, GradientCheckpointingLayer)]


def linear_layers(model: Any) -> list[str]:
    """The names of the text decoder's linear layers."""
    # A state-space mixer's kernels read its output weight directly, past any adapter.
    unreachable = {getattr(each, "out_proj", None) for each in _mixers(model) if "DeltaNet" not in type(each).__name__}
    heads = {model.get_output_embeddings(), getattr(model, "score", None)}
    heads |= {each for name, each in model.named_modules() if "pooler" in name.split(".") and reader_of(model)}
    wanted = set(backbone_of(model).modules()) - unreachable - heads
    return [name for name, module in model.named_modules() if module in wanted and _is_linear(module)]


def expert_stacks(model: Any) -> dict[str, tuple[nn.Module, str]]:
    """By name, each weight that holds a matrix for every expert: its module, and its name there."""
    return {
        f"{name}.{own_name}": (module, own_name)
        for name, module in model.named_modules()
        if is_experts(module)
        for own_name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def outermost_experts(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    """Each module of experts, after what the model calls: the outermost peft layer around it, or itself."""
    outermost: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        inner = module.get_base_layer() if isinstance(module, ParamWrapper) else module
        if is_experts(inner):
            outermost.setdefault(inner, module)
    return [(outer, experts) for experts, outer in outermost.items()]


def mixer_chunk(model: nn.Module) -> int | None:
    """The tokens that Mamba or linear attention takes at a time; None if the model has neither."""
    return max((getattr(each, "chunk_size", 64) for each in _mixers(model)), default=None)


def _mixers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "A_log")]


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def layer_configs(config: Any) -> list[Any]:
    """The config of each decoder layer. In some models, such as Gemma 4, the head size differs between them."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * getattr(text, "num_hidden_layers", 1)


def attention_widths(layer_config: Any) -> tuple[int, int, int]:
    """Query heads, key heads and the size of a head. A model without attention counts as one head."""
    heads = getattr(layer_config, "num_attention_heads", None) or 1
    head_size = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // heads
    return heads, getattr(layer_config, "num_key_value_heads", None) or heads, head_size


def _is_linear(module: nn.Module) -> bool:
    """Falcon has a subclass. So do some routers, under another name."""
    return isinstance(module, Conv1D) or (
        isinstance(module, nn.Linear) and type(module).__name__ in ("Linear", "FalconLinear")
    )


def experts_per_token(config: Any) -> int:
    text = config.get_text_config()
    counts = (getattr(text, name, None) for name in ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k"))
    return next((count for count in counts if isinstance(count, int)), 1)
