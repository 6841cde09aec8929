"""Tiny random encoders with their tokenizers, and records for `classify`, `embed` and `rerank`."""

import string

import torch
from tiny import save_tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *string.ascii_letters, *string.digits, *string.punctuation]
_SHAPE = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
_SHAPES = {
    "distilbert": {"dim": 32, "n_heads": 4, "n_layers": 2, "hidden_dim": 48},
    "modernbert": _SHAPE
    | {"local_attention": 8, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
    | {"cls_token_id": 0, "sep_token_id": 2},
}
_WORDS = ["red", "a blue one", "is it green or not", "no", "perhaps yellow, today"]

TEXTS = [{"text": f"{_WORDS[row % 5]} {row}", "label": ["cold", "hot", "mild"][row % 3]} for row in range(7)]
QUERIES = [
    {"query": f"q{row} {_WORDS[row % 5]}", "positive": f"{_WORDS[row * 2 % 5]} d{row}", "negatives": [f"other {row}"]}
    for row in range(6)
]


def encoder_tokenizer(has_types):
    """One token for each character."""
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(_TOKENS)}, [], unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    special = {f"{name.lower()}_token": f"[{name}]" for name in ("CLS", "PAD", "SEP", "UNK")}
    names = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special)


def save_reader(folder, family="bert"):
    """An encoder as it is published before any task, or for any other family a decoder."""
    if family not in ENCODERS:
        save_tiny_model(folder, family)
        tiny_tokenizer(chat_template=None).save_pretrained(folder)
        (folder / "chat_template.jinja").unlink()
        return folder
    special = {"vocab_size": len(_TOKENS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, max_position_embeddings=66, **special, **_SHAPES.get(family, _SHAPE))
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(config)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * 0.2 + (weight.data == 1).all()
    model.save_pretrained(folder)
    encoder_tokenizer(has_types=family == "bert").save_pretrained(folder)
    return folder
