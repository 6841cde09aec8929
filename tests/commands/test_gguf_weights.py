"""The weights of a GGUF file: each family's, RoPE's, and the types that they are stored in."""

import shutil

import gguf
import pytest
import torch
from families import family_model, save_family
from gguf_checks import (
    GGUF,
    WRITTEN,
    as_printed,
    fields_of,
    gap_of_family,
    largest_gap,
    likeliest,
    needs_llama_cpp,
    next_logprobs,
    with_random_adapter,
)
from peft import PeftModel
from tiny import save_tiny_model, tiny_tokenizer, uneven_pairs
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunefork
from tunefork._export.gguf import architectures
from tunefork._export.gguf.converter import find_converter

pytestmark = pytest.mark.slow

ROPE = {"rope_theta": 100.0, "original_max_position_embeddings": 64}
LLAMA3 = {**ROPE, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {**ROPE, "rope_type": "yarn", "factor": 8.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
NO_MAMBA = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED_KEYS |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
MODELS = {family: (family, {}) for family in WRITTEN} | {
    "granite 4 without experts": ("granitemoehybrid", NO_EXPERTS | {"mamba_n_groups": 2}),
    "granite 4 without mamba": ("granitemoehybrid", NO_MAMBA),
    "granite 4 with neither": ("granitemoehybrid", NO_MAMBA | NO_EXPERTS),
    "gemma4 with shared keys": ("gemma4", SHARED_KEYS),
    "gemma4 with experts": ("gemma4", GEMMA4_EXPERTS),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "yarn with betas": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 2, "beta_slow": 0.2}}),
    "yarn with mscale": ("qwen2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    "yarn, not truncated": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5, "truncate": False}}),
}


def trained(base, run):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.model_path).eval()


@needs_llama_cpp
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(every=15)
def test_llama_cpp_gives_the_trained_models_log_probabilities(tmp_path, name, record_property):
    family, changes = MODELS[name]
    record_property("gap", gap := gap_of_family(family, tmp_path, **changes))
    assert gap < 0.01


def with_long_rope(folder):
    threshold = {"original_max_position_embeddings": 128}
    return save_tiny_model(folder, "phi3", rope_parameters=LONG_ROPE | threshold, **threshold)


@needs_llama_cpp
@pytest.mark.parametrize(("repeats", "length"), [(1, 100), (150, 200)])
@pytest.mark.sampled(every=2)
def test_long_rope_is_served_with_the_trained_factors(sft, tmp_path, repeats, length):
    base = with_long_rope(tmp_path / "base")
    run = sft(model=base, data=[{"prompt": " red" * repeats, "completion": "Yes"}], steps=1, lr=1e-2, plain=True)
    result = tunefork.export(run, out=tmp_path / "out", **GGUF)
    assert largest_gap(result, trained(base, run), [length]) < 0.01


def test_long_rope_with_records_on_both_sides_is_refused(sft, tmp_path):
    data = [{"prompt": " red" * repeats, "completion": "Yes"} for repeats in (1, 150)]
    run = sft(model=with_long_rope(tmp_path / "base"), data=data, steps=1, plain=True)
    with pytest.raises(tunefork.RefusedError, match="LongRoPE changes its factors at 128 tokens"):
        tunefork.export(run, out=tmp_path / "out", **GGUF)


@needs_llama_cpp
@pytest.mark.exhaustive
def test_the_default_type_keeps_the_effect_of_a_short_last_stage(sft, llama, tmp_path):
    first = sft(steps=2, lr=1e-2)
    cpu = {"device": "cpu", "precision": "fp32", "plain": True}
    second = tunefork.dpo(model=first.path, data=uneven_pairs(4), steps=1, lr=5e-6, out=tmp_path / "dpo", **cpu)
    result, ids = tunefork.export(second, out=tmp_path / "out", **GGUF), list(range(40, 70))
    before, after = (next_logprobs(trained(llama, run), ids) for run in (first, second))
    with as_printed(result) as server:
        found = likeliest(server, ids)
    effect, lost = (sum(abs(other[token] - after[token]) for token in found) for other in (before, found))
    assert (result["quantize"], lost < effect / 10) == ("f32", True)


@needs_llama_cpp
@pytest.mark.parametrize("is_guarded", [True, False])
@pytest.mark.sampled(every=2)
def test_a_matrix_whose_input_overflows_f16_is_stored_in_fp32(tmp_path, monkeypatch, is_guarded):
    # As in the published Granite 4 350M, whose first token has activations of over 65,000.
    model = family_model("llama", **WRITTEN["llama"])
    mlp = model.model.layers[0].mlp
    with torch.no_grad():
        mlp.up_proj.weight.mul_(1e4)
        mlp.gate_proj.weight.mul_(10)
        mlp.down_proj.weight.div_(1e3)
    model.save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    model = with_random_adapter("llama", base, tmp_path / "adapter")
    if is_guarded:
        result = tunefork.export(tmp_path / "adapter", out=tmp_path / "out", quantize="f16", **GGUF)
        assert largest_gap(result, model, [16]) < 0.01
    else:
        monkeypatch.setattr(architectures, "largest_inputs", lambda *_: {})
        with pytest.raises(tunefork.RunFailedError, match=r"llama(\.cpp|-server)"):
            tunefork.export(tmp_path / "adapter", out=tmp_path / "out", quantize="f16", **GGUF)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["q4_k_m", "q8_0", "bf16", "Q5_1", "iq3_s"])
@pytest.mark.sampled(every=5)
def test_a_rounded_file_has_the_asked_type_and_its_gap_is_measured(tmp_path, kind):
    base = save_family(tmp_path / "base", "llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    with_random_adapter("llama", base, tmp_path / "adapter")
    result = tunefork.export(tmp_path / "adapter", out=tmp_path / "out", quantize=kind, **GGUF)
    assert result["f16_logprob_gap"] < result["logprob_gap"]
    assert fields_of(tmp_path / "out")["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"]
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["Modelfile", "README.md", "model.gguf"]


@needs_llama_cpp
def test_an_unknown_type_is_refused_with_those_of_llama_quantize(tmp_path):
    with pytest.raises(tunefork.RefusedError, match=r"no type q9.*iq4_xs.*q2_k.*q6_k.*tq1_0"):
        tunefork.export(tmp_path / "run", out=tmp_path / "out", quantize="q9", **GGUF)


@pytest.mark.skipif(
    not (find_converter() and shutil.which("llama-server")), reason="llama.cpp's converter is not on the PATH"
)
@pytest.mark.exhaustive
def test_another_family_goes_through_llama_cpps_converter(tmp_path):
    # The converter takes only a published tokenizer, so this test downloads one.
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    special = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    model = family_model("olmoe", vocab_size=len(tokenizer), num_key_value_heads=4, **special)
    model.save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    model = with_random_adapter("olmoe", base, tmp_path / "adapter")
    assert largest_gap(tunefork.export(tmp_path / "adapter", out=tmp_path / "out", **GGUF), model) < 0.01


@pytest.mark.parametrize(("family", "cause"), [("olmo3", "its family is olmo3"), ("qwen3_moe", "norm_topk_prob")])
def test_without_the_converter_another_family_is_refused(tmp_path, monkeypatch, family, cause):
    with_random_adapter(family, save_family(tmp_path / "base", family), tmp_path / "adapter")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tunefork.RefusedError, match=rf"{cause}.*convert_hf_to_gguf\.py"):
        tunefork.export(tmp_path / "adapter", out=tmp_path / "out", **GGUF)
