"""One family of each kind. `make test-families` runs them all, and writes docs/models.md from what it ran."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from families import FAMILIES, family_model, published_class, save_family
from family_checks import check_family, tensor_shapes
from oracles import assert_same_training, column, saved_weights
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from spies import PADDED_DECODING
from tiny import tiny_tokenizer, uneven_pairs
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._checks import fast_paths
from tunefork._models.fast import families as fused

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "release-1" / "families"
CPU = {"device": "cpu", "precision": "fp32"}


@pytest.mark.parametrize(
    ("family", "is_folded", "fused_whole", "adapts_experts"),
    [
        ("smollm3", False, 2, False),  # Dense, with layers that have no RoPE.
        ("mixtral", False, 2, True),  # Experts whose files have other names than the model's.
        ("deepseek_v3", False, 0, True),  # Shared experts, a dense first layer and latent attention.
        ("gpt_oss", True, 0, True),  # Attention sinks, and experts that are transposed and have biases.
        ("granitemoehybrid", True, 0, True),  # Mamba.
        ("gemma4", False, 0, False),  # Multimodal, with a head size that differs by layer.
        ("mistral3", False, 2, False),  # Multimodal, with no text-only class.
        ("qwen3_5", True, 0, False),  # Multimodal, with linear attention.
        ("llama4", True, 0, True),  # Multimodal, with chunked attention and experts of its own kind.
    ],
)
@pytest.mark.sampled(every=3)
def test_a_family_goes_from_training_to_export(family, is_folded, fused_whole, adapts_experts, tmp_path):
    found = check_family(family, tmp_path)
    assert (found["is_folded"], found["fused_whole"], found["adapts_experts"]) == (
        is_folded,
        fused_whole,
        adapts_experts,
    )


def test_every_fused_family_is_among_those_that_are_checked():
    checked = {family_model(family).config.get_text_config().model_type for family in FAMILIES}
    assert fused.FAMILIES.keys() - checked == set()


def test_the_page_of_models_lists_every_family_that_is_checked():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert [family for family in FAMILIES if f"| `{family}` |" not in page] == [], "run `make test-families`"


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
@pytest.mark.parametrize("settings", [{}, {"quantize": "nf4"}, {"adapter": "none"}, {"recompute": True}], ids=str)
@pytest.mark.sampled(every=3)
def test_a_run_in_bf16_takes_the_fast_paths_and_follows_the_one_in_fp32(family, settings, sft, device, tmp_path):
    base = save_family(tmp_path, family)
    half = sft(model=base, steps=2, device=device.type, precision="bf16", **settings)
    assert all(half.info["choices"][path]["value"] for path in ("prefix_forest", "chunked_head", "fused_layers"))
    assert column(half, "loss") == pytest.approx(column(sft(model=base, steps=2, **settings), "loss"), rel=3e-2)


@pytest.mark.parametrize(
    "settings", [{"adapter": "dora"}, {"adapter": "cpt", "shots": 1}, {"quantize": "nf4"}], ids=str
)
def test_other_adapters_on_a_multimodal_hybrid_with_experts_equal_the_reference(settings, sft, tmp_path):
    settings = {"model": save_family(tmp_path, "qwen3_5_moe"), "steps": 2, **settings}
    fast = sft(**settings)
    assert "folded" in fast.info["choices"]["prefix_forest"]["reason"]
    assert_same_training(fast, sft(**settings, plain=True), saved_weights(sft(**settings | {"steps": 1}, lr=0)))


@pytest.mark.parametrize("method", ["kto", "reward", "ppo"])
def test_other_methods_on_a_multimodal_hybrid_equal_the_reference(method, tmp_path, ran):
    settings = {
        "model": save_family(tmp_path / "base", "qwen3_5"),
        "data": uneven_pairs(5),
        "steps": 2,
        "lr": 1e-3,
        **CPU,
    }
    if method == "ppo":
        settings |= {"reward": "pattern:[a-m]{2}", "max_new_tokens": 6}
    plain = getattr(tunefork, method)(**settings, plain=True, out=tmp_path / "plain")
    fast = getattr(tunefork, method)(**settings, out=tmp_path / "fast")
    assert fast.info["choices"]["prefix_forest"]["value"]
    assert bool(ran[PADDED_DECODING]) == (method == "ppo")
    assert column(fast, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4, abs=1e-5)


def test_a_multimodal_models_adapter_fails_on_its_text_only_class_and_is_not_left_unread(sft, tmp_path):
    run = sft(model=save_family(tmp_path, "qwen3_5_moe"), steps=1)
    with pytest.raises(ValueError, match="not found"):
        AutoPeftModelForCausalLM.from_pretrained(run.model_path)


def test_a_family_without_a_sequence_classifier_is_refused_as_a_reward_model(tmp_path):
    with pytest.raises(tunefork.RefusedError, match="no sequence classifier for gemma4"):
        tunefork.reward(model=save_family(tmp_path, "gemma4"), data=uneven_pairs(3), out=tmp_path / "run", **CPU)


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.sampled(every=2)
def test_a_routers_near_ties_neither_fail_a_bf16_export_nor_loosen_its_limit(seed, sft, tmp_path):
    run = sft(model=save_family(tmp_path / "base", "qwen3_moe", torch.bfloat16), seed=seed)
    result = tunefork.export(run, out=tmp_path / "export", dtype="bf16", device="cpu")
    assert result["gap"] < result["limit"] < 0.2


def test_a_full_fine_tune_keeps_the_tower_and_the_draft_layers_as_they_were(sft, tmp_path):
    base = save_family(tmp_path, "qwen3_5")
    before = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 4)}
    save_file(before, base / "model.safetensors", {"format": "pt"})
    after = saved_weights(sft(model=base, adapter="none", steps=2))
    assert after.keys() == before.keys()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith(("model.visual.", "mtp."))}


def test_another_tools_adapter_that_reaches_into_the_tower_is_exported_whole(tmp_path):
    base = save_family(tmp_path / "base", "gemma3")
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(published_class("gemma3").from_pretrained(base), config)
    model.save_pretrained(tmp_path / "adapter")
    tiny_tokenizer().save_pretrained(tmp_path / "adapter")
    tunefork.export(tmp_path / "adapter", out=tmp_path / "export", device="cpu")
    found = published_class("gemma3").from_pretrained(tmp_path / "export").state_dict()
    torch.testing.assert_close(found, model.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("settings", "expert_rank", "adapted"),
    [
        ({}, 8, {"self_attn", "experts"}),
        ({"rank": 1}, 1, {"self_attn", "experts"}),
        ({"targets": "gate_proj,up_proj"}, 8, {"experts"}),
        ({"targets": "self_attn"}, None, {"self_attn"}),
        ({"adapter": "dora"}, None, {"self_attn"}),
    ],
    ids=["default", "rank 1", "gate and up", "attention", "dora"],
)
def test_experts_share_the_rank_and_routers_stay_frozen(settings, expert_rank, adapted, sft, tmp_path, capfd):
    base = save_family(tmp_path, "qwen3_moe")
    run = sft(model=base, steps=1, **settings)
    shapes = tensor_shapes(run.model_path)
    assert {"experts" if ".experts." in name else name.split(".")[5] for name in shapes} == adapted
    ranks = {shape[0] // 4 for name, shape in shapes.items() if ".experts." in name and ".lora_A." in name}
    assert ranks == {expert_rank} - {None}

    weights = dict(family_model("qwen3_moe").named_parameters())
    parts = {"self_attn": ("self_attn", "_proj"), "experts": (".experts.", "gate_up" if "targets" in settings else "")}
    reached = [each for name, each in weights.items() if any(all(x in name for x in parts[key]) for key in adapted)]
    share = sum(map(torch.numel, reached)) / sum(map(torch.numel, weights.values()))
    assert run.info["adapter"]["adapted_share"] == pytest.approx(share)
    assert f"adapt {share:.1%} of the model's" in capfd.readouterr().err


def test_no_experts_whole_update_is_formed(sft, tmp_path, monkeypatch, ran):
    from peft.tuners.lora import ParamWrapper

    forward = ParamWrapper.forward
    monkeypatch.setattr(ParamWrapper, "forward", lambda *a, **k: (ran.update(["peft's"]), forward(*a, **k))[1])
    base = save_family(tmp_path, "qwen3_moe")
    sft(model=base, steps=1)
    assert not ran["peft's"]
    sft(model=base, steps=1, plain=True)
    assert ran["peft's"]


def test_the_start_up_check_keeps_no_experts_whole_weight(sft, tmp_path, monkeypatch):
    kept, run = [], fast_paths._run

    def watched(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape) or each, lambda each: each):
            return run(*arguments)

    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fast_paths, "_run", watched)
    base = save_family(tmp_path / "model", "qwen3_moe")
    sft(model=base, steps=1, plain=True)
    stack = AutoModelForCausalLM.from_pretrained(base).model.layers[-1].mlp.experts.gate_up_proj
    assert kept
    assert stack.numel() not in {shape.numel() for shape in kept}


def test_plain_builds_no_fused_layer(sft, monkeypatch):
    monkeypatch.delattr("tunefork._models.fast.patches.FusedModel")
    assert sft(steps=1, plain=True).info["choices"]["fused_layer_count"]["value"] == 0


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
def test_what_the_first_release_saved_evaluates_resumes_and_exports(family, tmp_path, monkeypatch):
    """That release trained Qwen3.5 in its text-only class, and left DeepSeek's experts whole under NF4."""
    monkeypatch.chdir(shutil.copytree(FIRST_RELEASE, tmp_path / "copy"))
    finished = tunefork.Run(f"{family}-finished")
    recorded = pytest.approx(column(finished, "loss", "eval")[-1], rel=1e-5)
    resumed = tunefork.resume(f"{family}-stopped")
    assert [stretch["until_step"] for stretch in resumed.info["earlier_stretches"]] == [1]
    assert column(resumed, "loss", "eval")[-1] == recorded
    targets = [{name.replace("language_model.", "") for name in saved_weights(run)} for run in (finished, resumed)]
    assert targets[0] == targets[1]

    tunefork.export(finished, out="export", dtype="fp32", device="cpu")
    assert tensor_shapes(Path("export")) == tensor_shapes(Path(family))
    assert json.loads(Path("export/config.json").read_text())["architectures"] == [published_class(family).__name__]
    for model in (finished, resumed, "export"):
        assert tunefork.eval(model, data="records.jsonl", plain=True, **CPU)["model"]["loss"] == recorded
