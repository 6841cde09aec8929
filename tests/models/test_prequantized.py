"""Checkpoints that come quantised train as their unpacked weights do. Each is packed here, without tunefork."""

import json

import pytest
import torch
from families import family_model, published_class
from oracles import column, relative_gap
from safetensors.torch import load_file, save_file
from tiny import tiny_tokenizer, uneven_pairs, uneven_records

import tunefork

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return None
    blocks = weight.view(len(weight) // 16, 16, -1, 16)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    packed = {name: codes.view_as(weight), f"{name}_scale_inv": scales[:, 0, :, 0]}
    return packed, (codes.float() * scales).view_as(weight)


def mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, width, height = weight.shape
    codes = torch.randint(16, (experts, height, width // 32, 32))
    powers = torch.randint(-5, -3, codes.shape[:3])
    packed = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": powers + 127}
    values = _FP4[codes] * 2.0 ** powers[..., None]
    return {key: each.to(torch.uint8) for key, each in packed.items()}, values.flatten(2).mT


def bitsandbytes(name, weight):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    if not name.endswith("_proj.weight"):
        return None
    codes, state = quantize_4bit(weight, quant_type="nf4")
    packed = {name: codes, **{f"{name}.{key}": each for key, each in state.as_dict(packed=True).items()}}
    return packed, dequantize_4bit(codes, state)


WIDE = {"hidden_size": 64, "intermediate_size": 64}
SCHEMES = {
    "fp8": ("qwen3_moe", fp8, {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}),
    "mxfp4": ("gpt_oss", mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "bitsandbytes": (
        "qwen3",
        bitsandbytes,
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    ),
}


def add_to_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def save_both(folder, family, pack, scheme):
    """The folders of the packed checkpoint and of its unpacked values."""
    for name in ("packed", "whole"):
        family_model(family, **WIDE).save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    packed, whole = {}, {}
    for name, weight in load_file(folder / "whole/model.safetensors").items():
        own, whole[name] = pack(name, weight) or ({name: weight}, weight)
        packed |= own
    assert len(packed) > len(whole)
    for name, tensors in (("packed", packed), ("whole", whole)):
        contiguous = {key: each.contiguous() for key, each in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors", {"format": "pt"})
    add_to_config(folder / "packed", quantization_config=scheme)
    return folder / "packed", folder / "whole"


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.sampled(every=2)
@pytest.mark.slow
def test_a_quantised_checkpoint_trains_and_exports_as_its_unpacked_weights(scheme, quantize, sft, tmp_path):
    family = SCHEMES[scheme][0]
    settings = {"steps": 2, "quantize": quantize, "plain": quantize == "nf4"}
    runs = [sft(model=model, **settings) for model in save_both(tmp_path, *SCHEMES[scheme])]
    assert column(runs[0], "loss") == pytest.approx(column(runs[1], "loss"), rel=1e-5)
    logits = []
    for number, run in enumerate(runs):
        tunefork.export(run, out=tmp_path / f"export-{number}", dtype="fp32", device="cpu")
        exported = published_class(family).from_pretrained(tmp_path / f"export-{number}")
        assert not hasattr(exported.config, "quantization_config")
        logits.append(exported(torch.arange(3, 30)[None]).logits)
    assert relative_gap(*logits) < 1e-4


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
    ],
)
def test_any_other_scheme_is_refused_by_name_without_its_weights(scheme, name, tmp_path):
    family_model("llama").config.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    add_to_config(tmp_path, quantization_config=scheme)
    with pytest.raises(tunefork.RefusedError, match=f"quantised with {name},"):
        tunefork.sft(model=tmp_path, data=uneven_records(3), out=tmp_path / "run")


@pytest.mark.slow
def test_a_new_score_layer_is_not_packed(tmp_path):
    family, pack, scheme = SCHEMES["bitsandbytes"]
    models = save_both(tmp_path, family, pack, scheme | {"llm_int8_skip_modules": ["lm_head"]})
    settings = {"data": uneven_pairs(3), "device": "cpu", "precision": "fp32"}
    runs = [tunefork.reward(model=each, out=each / "run", **settings) for each in models]
    assert column(runs[0], "grad_norm") == pytest.approx(column(runs[1], "grad_norm"), rel=1e-4)


def test_experts_that_bitsandbytes_packed_are_refused_by_name(sft, tmp_path):
    packed, _ = save_both(tmp_path, "qwen3_moe", *SCHEMES["bitsandbytes"][1:])
    with pytest.raises(tunefork.RefusedError, match="experts that bitsandbytes packed"):
        sft(model=packed)
