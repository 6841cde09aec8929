"""Checkpoints that come quantised. transformers unpacks them as they are read."""

from importlib.util import find_spec
from typing import Any

from transformers import FineGrainedFP8Config, Mxfp4Config

from tunefork._core.errors import RefusedError
from tunefork._core.lazy import torch


def scheme_of(config: Any) -> dict[str, Any]:
    """The checkpoint's `quantization_config`; empty if its weights are whole."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return dict(stored or {})


def unpacking_of(config: Any, name: str) -> dict[str, Any]:
    """What `from_pretrained` needs in order to read the checkpoint onto the host, for `unpack` to finish."""
    if not (scheme := scheme_of(config)):
        return {}
    method = scheme.get("quant_method") or "bitsandbytes"
    if method == "fp8":
        return {"quantization_config": FineGrainedFP8Config(dequantize=True), "device_map": "cpu"}
    if method == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True), "device_map": "cpu"}
    if method == "bitsandbytes" and scheme.get("load_in_4bit"):
        if not find_spec("bitsandbytes"):
            raise RefusedError(f"{name} was quantised by bitsandbytes. Install that, with `pip install bitsandbytes`.")
        return {"device_map": "cpu"}
    raise RefusedError(
        f"{name} is quantised with {'bitsandbytes 8-bit' if method == 'bitsandbytes' else method}, which tunefork "
        "cannot unpack: it reads bitsandbytes 4-bit, MXFP4 and FP8. Use the original model, with --quantize nf4."
    )


def keep_unpacked(config: Any, new_layer: str) -> None:
    """bitsandbytes packs every linear layer that its config does not list, including one that the files lack."""
    if skipped := scheme_of(config).get("llm_int8_skip_modules"):
        skipped.append(new_layer)


def refuse_packed_experts(config: Any, name: str, unread: list[str]) -> None:
    if scheme_of(config).get("load_in_4bit") and any(".experts." in each for each in unread):
        raise RefusedError(
            f"{name} has experts that bitsandbytes packed one by one, which transformers cannot read. "
            "Use the original model, with --quantize nf4."
        )


def unpack(model: Any, dtype: "torch.dtype") -> None:
    """Only bitsandbytes' layers are still packed once they are read. `model.dequantize` fails on those left unread."""
    if not getattr(model, "is_quantized", False):
        return
    # It is an extra, and takes seconds to import.
    from bitsandbytes.nn import Linear4bit
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    for name in [name for name, module in model.named_modules() if isinstance(module, Linear4bit)]:
        packed = model.get_submodule(name)
        whole = torch.nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta", dtype=dtype)
        if not packed.weight.is_meta:
            whole.weight = torch.nn.Parameter(dequantize_bnb_weight(packed.weight).to(dtype))
        whole.bias = packed.bias
        model.set_submodule(name, whole)
    model.hf_quantizer.remove_quantization_config(model)
    vars(model).pop("is_loaded_in_4bit", None)  # peft would look for bitsandbytes' layers.
