"""Tiny random models and a tokenizer for them, made on the spot."""

import json
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 320
WINDOW = 8

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_GEMMA = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {**SHAPE, "tie_word_embeddings": True},
    "qwen2": SHAPE,
    "qwen3": {**SHAPE, "head_dim": 16},
    "qwen3_moe": {**SHAPE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {**SHAPE, "sliding_window": WINDOW},
    "gemma3_text": {**SHAPE, **_GEMMA, "query_pre_attn_scalar": 12, "final_logit_softcapping": 2.0},
    "gemma2": {**SHAPE, **_GEMMA, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "phi3": SHAPE,
    "granite": {**SHAPE, "logits_scaling": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "lfm2": {**SHAPE, "layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}


@cache
def _trained_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(["system\nuser\nassistant\nWhat is the colour? Colour: red or blue. Yes"] * 4, trainer)
    return core.to_str()


def tiny_tokenizer(chat_template=CHATML):
    """Byte-level BPE whose padding and stop token are both id 2."""
    core = Tokenizer.from_str(_trained_tokenizer())
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=chat_template
    )


def tiny_model(family="llama", **changes):
    """Weights are large, and norms and biases uneven, so that a fault shows."""
    special = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2}
    config = AutoConfig.for_model(family, **{**FAMILIES.get(family, SHAPE), **special, **changes})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model.eval()


def save_tiny_model(folder, family="llama", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def uneven_records(count):
    return [
        {"prompt": f"What is {row}?" + " Yes" * (row % 3), "completion": f"{row} is" + " red or blue" * (row % 5)}
        for row in range(count)
    ]


def uneven_pairs(count):
    return [
        {"prompt": record["prompt"], "chosen": record["completion"], "rejected": "No" + " colour" * (row % 4)}
        for row, record in enumerate(uneven_records(count))
    ]
