"""Tokenizers with habits that the tiny one lacks."""

from tiny import tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast


def with_bos(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A <|im_end|>", special_tokens=[("<|endoftext|>", 0), ("<|im_end|>", 2)]
    )
    return tokenizer


def sentencepiece_like():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=["\n"], show_progress=False)
    core.train_from_iterator(["Colour:", "red", "blue"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
