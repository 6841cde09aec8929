"""What every adapter must do, and LoRA's own options."""

import itertools
import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from oracles import (
    assert_same_training,
    column,
    eager_logprobs,
    flat,
    relative_gap,
    saved_weights,
    stopping_after,
)
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from ranks import run_on_ranks
from tiny import CHATML, save_tiny_model, tiny_model, uneven_pairs
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._config import TrainSettings
from tunefork._devices import Cpu
from tunefork._job.trainer import gather_to_cpu
from tunefork._kernels.nf4 import rounded_as_nf4
from tunefork._models.adapters.lora import with_lora
from tunefork._objectives.methods import METHODS, refuse_incompatible

ADAPTERS = {
    "lora": {"targets": "q_proj,mlp"},
    "rslora": {"rslora": True},
    "dora": {"adapter": "dora"},
    "eva": {"adapter": "eva", "rank": 4, "eva_batches": 3},
    "cpt": {"adapter": "cpt", "shots": 2},
    "qlora": {"quantize": "nf4"},
    "tokens": {"train_tokens": "<|im_start|>,<|im_end|>"},
}
LEARNING = {"batch_size": 4, "steps": 4}
TEXT = torch.arange(3, 40)[None]


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=TEXT.to(next(model.parameters()).device), labels=None).logits.cpu()


def loaded_by_peft(run):
    base = AutoModelForCausalLM.from_pretrained(run.config["model"])
    model = PeftModel.from_pretrained(base, run.model_path, torch_device="cpu").eval()
    if run.config["quantize"] == "nf4":
        for name, weight in model.named_parameters():
            if name.endswith("proj.base_layer.weight"):
                weight.data = rounded_as_nf4(weight.data)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.sampled(every=2)
def test_an_adapter_resumes_to_the_cpus_result_and_loads_and_exports_as_trained(
    name, device, sft, tmp_path, monkeypatch
):
    settings, folder, trained = {**ADAPTERS[name], **LEARNING}, tmp_path / "run", []
    with stopping_after(2):
        sft(**settings, device=device.type, out=folder)

    def look_first(policy, *arguments, **keywords):
        policy.patches.use([])
        trained.append(logits_of(policy.model))
        gather_to_cpu(policy, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr("tunefork._job.trainer.gather_to_cpu", look_first)
        run = tunefork.resume(folder)

    assert_same_training(run, sft(**settings), saved_weights(sft(**settings | {"lr": 0, "steps": 1})))
    assert (logits_of(loaded_by_peft(run)) - trained[0]).abs().max() < 1e-5
    if name == "cpt":
        with pytest.raises(tunefork.RefusedError, match="CPT"):
            tunefork.export(folder, out=tmp_path / "merged")
    else:
        tunefork.export(folder, out=tmp_path / "merged", device=device.type, dtype="fp32")
        assert (logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")) - trained[0]).abs().max() < 1e-4


def test_dora_is_set_up_as_peft_sets_it_up():
    config = LoraConfig(r=4, target_modules="all-linear", use_dora=True)
    ours, theirs = with_lora(tiny_model(), config, Cpu(), seed=0), get_peft_model(tiny_model(), config)
    assert ours.peft_config["default"].use_dora
    for (name, found), (other, expected) in zip(ours.named_parameters(), theirs.named_parameters(), strict=True):
        assert (name, found.requires_grad) == (other, expected.requires_grad)
        assert ".lora_A." in name or found.equal(expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dora", "rslora", "lora", "eva", "tokens"])
@pytest.mark.sampled(every=2)
def test_an_adapter_goes_on_as_it_was_with_the_gradient_that_peft_gives(name, sft, llama, records):
    first = sft(**ADAPTERS[name], **LEARNING, lr=1e-2)
    again = sft(model=first.path, batch_size=13, steps=1)

    model = AutoPeftModelForCausalLM.from_pretrained(first.model_path, is_trainable=True).eval()
    lines = tunefork.preview(model=llama, data=records)
    loss = -torch.cat([eager_logprobs(model, line["ids"], line["trained"]) for line in lines]).mean()
    loss.backward()
    norm = flat({key: weight.grad for key, weight in model.named_parameters() if weight.requires_grad}).norm()
    assert [*column(again, "loss"), *column(again, "grad_norm")] == pytest.approx([loss.item(), norm.item()], rel=1e-5)
    assert saved_weights(again).keys() == saved_weights(first).keys()
    assert again.config["adapter"] == ("dora" if name == "dora" else "lora")


@pytest.mark.slow
def test_targets_choose_the_layers(sft):
    run = sft(targets="q_proj,layers.1.mlp", steps=1)
    adapted = {re.search(r"layers\.(.*)\.lora", name)[1] for name in saved_weights(run)}
    assert adapted == {
        "0.self_attn.q_proj",
        "1.self_attn.q_proj",
        "1.mlp.gate_proj",
        "1.mlp.up_proj",
        "1.mlp.down_proj",
    }
    assert json.loads((run.model_path / "adapter_config.json").read_text())["use_rslora"] is False
    with pytest.raises(tunefork.RefusedError, match="Did you mean q_proj"):
        sft(targets="qproj")
    with pytest.raises(tunefork.RefusedError, match="has adapter lora"):
        sft(model=run.path, adapter="dora")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_adapters_on_two_ranks_equal_one_process(device, sft, llama, records, tmp_path):
    earlier = sft(adapter="dora", **LEARNING)
    cases = {
        "dora": {"adapter": "dora", "parallel": "fsdp"},
        "dora-going-on": {"model": earlier.path, "parallel": "fsdp"},
        "tokens": {**ADAPTERS["tokens"], "parallel": "fsdp"},
        "cpt": ADAPTERS["cpt"],
        "qlora": ADAPTERS["qlora"],
    }
    common = {"model": llama, "data": records, "device": device.type, "precision": "fp32", "lr": 1e-3, **LEARNING}
    jobs = {name: {**common, **case, "out": tmp_path / name} for name, case in cases.items()}
    runs, _ = run_on_ranks(2, device.type, jobs, tmp_path)
    for name, case in cases.items():
        alone = sft(**case | LEARNING | {"parallel": "ddp"})
        assert column(runs[name], "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)
        origin = flat(saved_weights(sft(**case | {"parallel": "ddp", "lr": 0, "steps": 1})))
        assert relative_gap(flat(saved_weights(runs[name])) - origin, flat(saved_weights(alone)) - origin) < 1e-3


def test_the_manuals_table_is_what_is_refused_before_anything_is_read():
    page = (Path(__file__).parents[2] / "docs/reference/adapters.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (yes|no) \| (yes|no) \| (yes|no) \| (yes|no) \| (yes|no) \|$", page, re.M)
    assert [row[0] for row in rows] == ["lora", "dora", "eva", "cpt", "none"]
    for adapter, *cells in rows:
        sft, others, ddp, fsdp, nf4 = (cell == "yes" for cell in cells)
        for method, quantize, parallel in itertools.product(METHODS, ("none", "nf4"), ("ddp", "fsdp")):
            fits = (sft if method == "sft" else others) and (ddp if parallel == "ddp" else fsdp)
            fits &= quantize == "none" or nf4
            settings = TrainSettings.model_construct(adapter=adapter, quantize=quantize, parallel=parallel)
            with nullcontext() if fits else pytest.raises(tunefork.RefusedError):
                refuse_incompatible(method, settings)
    with pytest.raises(tunefork.RefusedError, match="cannot train by dpo"):
        tunefork.dpo(model="no such model", data="no such file", adapter="cpt")


@pytest.mark.slow
def test_a_reward_model_begins_from_an_adapter_with_rows_of_an_untied_head(sft, tmp_path):
    first = sft(model=save_tiny_model(tmp_path / "untied", "qwen2"), **ADAPTERS["tokens"], steps=1)
    run = tunefork.reward(model=first.path, data=uneven_pairs(3), out=tmp_path / "judge", lr=0, device="cpu")
    (rows,) = (name for name in saved_weights(run) if "trainable_tokens" in name)
    assert saved_weights(run)[rows].equal(saved_weights(first)[rows])


@pytest.mark.slow
def test_a_checkpoint_of_eva_exports_with_its_ranks(sft, tmp_path):
    settings = {**ADAPTERS["eva"], "rslora": True, "quantize": "nf4", "schedule": "constant", "lr": 1e-2}
    longer, shorter = sft(**settings, steps=3, save_every=2), sft(**settings, steps=2)
    tunefork.export(longer.path, out=tmp_path / "a", checkpoint=2)
    tunefork.export(shorter.path, out=tmp_path / "b")
    found, expected = (logits_of(AutoModelForCausalLM.from_pretrained(tmp_path / name)) for name in "ab")
    assert (found - expected).abs().max() < 1e-5


@pytest.mark.slow
def test_a_run_with_new_tokens_is_evaluated_beside_its_base_and_needs_that_base_unchanged(sft, records, tmp_path):
    base, template = save_tiny_model(tmp_path / "base"), tmp_path / "new.jinja"
    template.write_text(CHATML.replace("<|im_start|>", "<|turn|>"))
    run = sft(model=base, chat_template=template, train_tokens="<|turn|>", eval_data=records, steps=2)
    result = tunefork.eval(run.model_path, data=records, device="cpu", precision="fp32")
    assert [result["base"]["loss"], result["model"]["loss"]] == pytest.approx(column(run, "loss", "eval"), rel=1e-5)

    save_tiny_model(base, rms_norm_eps=0.1)
    with pytest.raises(tunefork.RefusedError, match="is not the base model that"):
        tunefork.export(run.path, out=tmp_path / "merged")
