"""A GGUF export in llama.cpp's own server, started with the printed command, against transformers and peft."""

import shlex
import shutil

import gguf
import pytest
import torch
from families import FAMILIES, published_class, save_family
from peft import LoraConfig, get_peft_model

import tunefork
from tunefork._export.gguf.engines import llama_server

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on the PATH")
GGUF = {"format": "gguf", "device": "cpu"}

_SCALES = FAMILIES["granite"][1] | {"embedding_multiplier": 1.5}
# The families that tunefork writes itself, with what brings each tiny model within what llama.cpp has a place for.
WRITTEN = {
    "granitemoehybrid": _SCALES,
    "granitemoe": _SCALES,
    "mistral": {"sliding_window": 256, "head_dim": 16},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    "qwen3_moe": {"norm_topk_prob": True},
    "llama": {"attention_bias": True},
    "gpt_oss": {"head_dim": 64},
    **{family: {} for family in ("granite", "qwen2", "qwen3", "phi3", "mixtral", "lfm2", "lfm2_moe", "qwen3_5")},
    **{family: {} for family in ("qwen3_5_moe", "gemma2", "gemma3_text", "gemma3", "gemma4")},
    **{family: {} for family in ("idefics3", "smolvlm", "mistral3")},
}


def fields_of(folder):
    return {name: field.contents() for name, field in gguf.GGUFReader(folder / "model.gguf").fields.items()}


def as_printed(result):
    return llama_server(shlex.split(result["serve"][0]))


def likeliest(server, ids):
    """The log-probabilities of the 20 likeliest next tokens, by id."""
    answer = server.ask("/completion", prompt=ids, n_predict=1, n_probs=20, grammar='root ::= "a"')
    return {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}


@torch.no_grad()
def next_logprobs(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1).tolist()


def largest_gap(result, model, lengths=(30, 200)):
    gaps = []
    with as_printed(result) as server:
        for ids in ([5 + at % 300 for at in range(length)] for length in lengths):
            expected = next_logprobs(model, ids)
            gaps += [abs(found - expected[token]) for token, found in likeliest(server, ids).items()]
    return max(gaps)


def with_random_adapter(family, base, folder):
    model = published_class(family).from_pretrained(base, attn_implementation="eager")
    outputs = r"(?!.*vis).*layers\.\d+\.self_attn\.(o|out)_proj"
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules=outputs, init_lora_weights=False))
    model.save_pretrained(folder)
    return model.eval()


def gap_of_family(family, folder, **changes):
    """Of an f16 file."""
    base = save_family(folder / "base", family, **WRITTEN.get(family, {}) | changes)
    model = with_random_adapter(family, base, folder / "adapter")
    return largest_gap(tunefork.export(folder / "adapter", out=folder / "gguf", quantize="f16", **GGUF), model)
