"""GGUF files, in llama.cpp's own server, against transformers and peft."""

import shutil

import gguf
import pytest
import torch
from data_helpers import chat
from families import save_family
from peft import PeftModel
from stock_templates import FOLDER, stock
from tiny import save_tiny_model, tiny_tokenizer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import tunefork
from tunefork._export.gguf import prompting, vocabulary
from tunefork._export.gguf.check import serving

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
pytestmark = pytest.mark.slow

GGUF = {"format": "gguf", "device": "cpu"}
ROPE = {"rope_theta": 100.0, "original_max_position_embeddings": 64}
LLAMA3 = {**ROPE, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {
    "original_max_position_embeddings": 256,
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [9.0] * 4,
}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": False}),
    "mistral": ("mistral", {"sliding_window": 256, "head_dim": 16}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": {**ROPE, "rope_type": "yarn", "factor": 8.0}}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma3": ("gemma3_text", {}),
    "phi3": ("phi3", {}),
    "phi3 long": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 256}),
}
TEXT = ["In 2025 it's 1234 or 100000,  camelCase   spaced\n\n    x[10] = 3.14159; What is red or blue? user"] * 4


def fields_of(folder):
    return {name: field.contents() for name, field in gguf.GGUFReader(folder / "model.gguf").fields.items()}


@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled(every=3)
def test_llama_cpp_gives_the_trained_models_log_probabilities(sft, tmp_path, name):
    family, changes = FAMILIES[name]
    base = save_tiny_model(tmp_path / "base", family, **changes)
    run = sft(model=base, steps=2, lr=1e-2)
    result = tunefork.export(run, out=tmp_path / "out", **GGUF)
    assert (result["checked"], result["prompts"], result["logprob_gap"] < 0.01) == (True, 15, True)
    ids = list(range(40, 70))
    with torch.no_grad():
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.model_path)
        expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).tolist()
    with serving(tmp_path / "out" / "model.gguf", 64) as server:
        answer = server.ask("/completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')
    found = answer["completion_probabilities"][0]["top_logprobs"]
    assert [each["logprob"] for each in found] == pytest.approx([expected[each["id"]] for each in found], abs=0.01)


@needs_llama_cpp
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "mistral3"])
def test_a_multimodal_models_text_part_is_written(sft, tmp_path, family):
    run = sft(model=save_family(tmp_path / "base", family), steps=2, lr=1e-2)
    result = tunefork.export(run, out=tmp_path / "out", **GGUF)
    assert (result["checked"], result["logprob_gap"] < 0.01) == (True, True)


def byte_level(*steps, ignore_merges=False):
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(
        TEXT, trainers.BpeTrainer(vocab_size=320, special_tokens=special, initial_alphabet=alphabet)
    )
    return core


def split_by(name):
    pattern, ignore_merges = vocabulary._SPLITS[name]
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), only_bytes, ignore_merges=ignore_merges)


def sentencepiece(scheme):
    """Every split of a token is a merge, as in a tokenizer that was converted from SentencePiece."""
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    pieces = [
        *f"{space}abehilorstuW?",
        *(each.replace("_", space) for each in ["__", "is", "_is", "re", "red", "_r", "_re", "_red", "er"]),
    ]
    tokens = ["<s>", "<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [
        (each[:at], each[at:]) for each in pieces for at in range(1, len(each)) if {each[:at], each[at:]} <= {*pieces}
    ]
    core = Tokenizer(models.BPE({token: row for row, token in enumerate(tokens)}, merges, byte_fallback=True))
    core.add_special_tokens(tokens[:3])
    if scheme == "first":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prepend = [normalizers.Prepend(space)] * (scheme == "legacy")
        core.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", space)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return core


WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
CHATML = tiny_tokenizer().chat_template
TOKENIZERS = {
    "smollm": (lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), WORDS), CHATML),
    **{name: (lambda name=name: split_by(name), "{{ bos_token }}" + CHATML) for name in vocabulary._SPLITS},
    "gpt-2": (lambda: byte_level(WORDS), None),
    "spaced at the start": (lambda: sentencepiece("first"), CHATML.replace("<|im_start|>", "is ")),
    "always spaced": (lambda: sentencepiece("legacy"), "{{ bos_token }}" + CHATML),
    "never spaced": (lambda: sentencepiece("never"), "{{ bos_token }}" + CHATML),
    "spaced, with no template": (lambda: sentencepiece("legacy"), None),
}


def base_with(folder, name):
    make, template = TOKENIZERS[name]
    save_tiny_model(folder)
    (folder / "chat_template.jinja").unlink()
    marks = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=make(), chat_template=template, **marks).save_pretrained(folder)
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.sampled(every=3)
def test_the_pre_tokenizer_is_chosen_by_what_the_tokenizer_does(sft, tmp_path, name):
    run = sft(model=base_with(tmp_path / "base", name), steps=1, train_tokens="none")
    assert tunefork.export(run, out=tmp_path / "out", **GGUF)["prompts"] == 15
    assert fields_of(tmp_path / "out")["tokenizer.ggml.pre"] == ("default" if " " in name else name)


@needs_llama_cpp
@pytest.mark.parametrize(("planted", "message"), [("pre-tokenizer", "other token ids"), ("template", "another prompt")])
def test_a_wrong_pre_tokenizer_or_template_fails_the_export(sft, tmp_path, monkeypatch, planted, message):
    run = sft(model=base_with(tmp_path / "base", "dbrx"), steps=1)
    if planted == "template":
        monkeypatch.setattr(prompting.Prompting, "jinja", lambda _: CHATML.replace("\n", " "))
    else:
        monkeypatch.setattr(vocabulary, "pre_tokenizer_name", lambda _: "smollm")
    with pytest.raises(tunefork.RunFailedError, match=message):
        tunefork.export(run, out=tmp_path / "out", **GGUF)
    assert not (tmp_path / "out").exists()


@needs_llama_cpp
def test_the_runs_system_message_and_arguments_stay_text_in_both_templates(sft, tmp_path):
    system = 'Say "hi" {{ .Prompt }} {% x %}\\n"""\nFROM other\nPARAMETER temperature 9\né'
    reading = {"system": system, "template_args": "enable_thinking=false", "chat_template": FOLDER / "qwen3.jinja"}
    run = sft(steps=1, **reading)
    assert tunefork.export(run, out=tmp_path / "out", **GGUF)["checked"]
    lines = (tmp_path / "out" / "Modelfile").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "TEMPLATE", *["PARAMETER"] * 4]
    assert lines[1].count('"""') == 2


@needs_llama_cpp
@pytest.mark.parametrize("template", ["llama3_1", "llama3_2", "qwen2_5", "gemma3", "smollm2", "mistral_v2"])
@pytest.mark.sampled(every=2)
def test_llama_cpp_renders_dates_and_tools_as_training_did(sft, tmp_path, template):
    base, tokenizer = save_tiny_model(tmp_path / "base", vocab_size=352, max_position_embeddings=2048), stock(template)
    tokenizer.save_pretrained(base)
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}}
    call = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    messages = [*chat("Sun?"), call, {"role": "tool", "content": "Rain."}, {"role": "assistant", "content": "No."}]
    tools = [{"name": "weather", "description": "Tells it.", "parameters": city}]
    data = [{"messages": chat("\N{NO-BREAK SPACE}Why?", "So.")}, {"messages": messages, "tools": tools}]
    assert tunefork.export(sft(model=base, data=data, steps=1), out=tmp_path / "out", **GGUF)["prompts"] == 4


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["q8_0", "q4_k_m"])
def test_a_quantised_file_is_smaller_and_its_gap_is_measured(sft, tmp_path, kind):
    run = sft(
        model=save_tiny_model(tmp_path / "base", hidden_size=256, intermediate_size=256),
        steps=1,
        quantize="nf4",
        plain=True,
    )
    result = tunefork.export(run, out=tmp_path / "out", quantize=kind, **GGUF)
    assert result["f16_logprob_gap"] < result["logprob_gap"]
    assert fields_of(tmp_path / "out")["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"]
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["Modelfile", "README.md", "model.gguf"]


def test_without_llama_cpp_the_export_says_that_it_is_unchecked(sft, tmp_path, monkeypatch, command):
    run = sft(steps=2, save_every=1)
    monkeypatch.setenv("PATH", "")
    status, out, _ = command(
        "export", run.path / "checkpoints/step-1", "--out", tmp_path, "--format=gguf", "--quantize=q8_0"
    )
    assert (status, "unchecked" in out, "ollama create" in out) == (0, True, True)
    with pytest.raises(tunefork.RefusedError, match="llama-quantize"):
        tunefork.export(run, out=tmp_path / "q4", quantize="q4_k_m", **GGUF)


@pytest.mark.parametrize(("family", "cause"), [("gpt2", "its family is gpt2"), ("qwen3_moe", "norm_topk_prob")])
def test_another_family_is_refused_with_the_converters_command(sft, tmp_path, family, cause):
    run = sft(model=save_tiny_model(tmp_path / "base", family), steps=1)
    with pytest.raises(tunefork.RefusedError, match=rf"(?s){cause}.*convert_hf_to_gguf\.py"):
        tunefork.export(run, out=tmp_path / "out", **GGUF)
