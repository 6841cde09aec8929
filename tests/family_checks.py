"""Taking one model family from training to export, against transformers and peft alone."""

import json
import warnings

import pytest
import torch
from families import published_class, save_family
from oracles import column, eager_logprobs, relative_gap
from peft import PeftModel
from safetensors import safe_open
from tiny import uneven_pairs, uneven_records

import tunefork

HARDWARE = {"device": "cpu", "precision": "fp32"}
IDS = torch.arange(3, 40)[None]


def tensor_shapes(folder):
    shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return shapes


def with_peft_alone(family, base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = published_class(family).from_pretrained(base, attn_implementation="eager")
        return PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu").eval()


def check_family(family, folder):
    """Fails where anything departs from the reference. Gives what `run.json` says of the family."""
    base, records, pairs = save_family(folder / "base", family), uneven_records(7), uneven_pairs(4)
    # Everything starts from an adapter whose B is no longer zero.
    first = tunefork.sft(model=base, data=records, steps=2, lr=1e-2, out=folder / "first", **HARDWARE)
    oracle = with_peft_alone(family, base, first.model_path)

    sft = tunefork.sft(model=first.path, data=records, steps=1, out=folder / "sft", **HARDWARE)
    rows = tunefork.preview(model=base, data=records)
    loss = -torch.cat([eager_logprobs(oracle, row["ids"], row["trained"]) for row in rows]).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in oracle.parameters() if each.grad is not None])
    assert column(sft, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert column(sft, "grad_norm") == pytest.approx([norm.item()], rel=1e-5)

    dpo = {"model": first.path, "data": pairs, "steps": 2, "lr": 1e-3, **HARDWARE}
    fast, plain = (tunefork.dpo(**dpo, plain=is_plain, out=folder / f"dpo-{is_plain}") for is_plain in (False, True))
    assert column(fast, "loss") == pytest.approx(column(plain, "loss"), rel=1e-5, abs=1e-5)
    assert column(fast, "grad_norm")[0] == pytest.approx(column(plain, "grad_norm")[0], rel=1e-5)

    sampling = {"reward": "pattern:[a-m]{2}", "group_size": 4, "max_new_tokens": 12, "batch_size": 3}
    grpo = tunefork.grpo(model=first.path, data=records, steps=1, **sampling, out=folder / "grpo", **HARDWARE)
    assert column(grpo, "grad_norm")[0] > 0

    tunefork.export(first, out=folder / "export", device="cpu")
    assert tensor_shapes(folder / "export") == tensor_shapes(base)
    assert json.loads((folder / "export/config.json").read_text())["architectures"] == [
        published_class(family).__name__
    ]
    exported = published_class(family).from_pretrained(folder / "export", attn_implementation="eager")
    with torch.no_grad():
        assert relative_gap(exported(IDS).logits, oracle(input_ids=IDS).logits) < 1e-5

    choices = sft.info["choices"]
    assert choices["prefix_forest"]["value"], choices["prefix_forest"]
    assert choices["fused_layers"]["value"], choices["fused_layers"]
    assert grpo.info["choices"]["shared_decoding"]["value"], grpo.info["choices"]["shared_decoding"]
    assert column(sft, "computed_tokens") < column(sft, "tokens")
    return {
        "is_folded": "folded" in choices["prefix_forest"]["reason"],
        "fused_whole": choices["fused_layer_count"]["value"],
        "fusion": choices["fused_layer_count"]["reason"],
        "adapts_experts": any("experts" in name and "shared" not in name for name in tensor_shapes(first.model_path)),
        "adapted_share": sft.info["adapter"]["adapted_share"],
    }
