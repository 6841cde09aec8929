"""Tiny vision-language models with their processors, and what transformers alone makes of a record."""

import json
import sys
from unittest.mock import patch

import numpy as np
import torch
import transformers
from families import FAMILIES, family_model
from PIL import Image
from stock_templates import FOLDER
from tiny import tiny_tokenizer
from transformers.models.pixtral import image_processing_pil_pixtral

_QWEN_TOKENS = {"image_token": "<|image_pad|>", "a": "<|vision_start|>", "b": "<|vision_end|>", "c": "<|video_pad|>"}
_QWEN = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 32**2, "longest_edge": 128**2}}
_TILES = {f"tile_{row}{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
_SMOL_TOKENS = {"image_token": "<image>", "a": "<fake_token_around_image>", "b": "<end_of_utterance>", **_TILES}
_SMOL = {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}}
_GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}

# A chat template that trl ships; special tokens; the processor's and the image processor's class; their settings.
_KINDS = {
    "idefics3": ("smolvlm", _SMOL_TOKENS, "Idefics3", "Idefics3", {"image_seq_len": 4}, _SMOL),
    "qwen3_vl": ("qwen3_vl", _QWEN_TOKENS, "Qwen3VL", "Qwen2VL", {}, _QWEN),
    "qwen3_5": ("qwen3_5_nothink", _QWEN_TOKENS, "Qwen3VL", "Qwen2VL", {}, _QWEN),
    "gemma3": (
        "gemma3",
        _GEMMA_TOKENS | {"a": "<start_of_turn>", "b": "<end_of_turn>"},
        *("Gemma3", "Gemma3", {"image_seq_length": 16}, {"size": {"height": 56, "width": 56}}),
    ),
    "mistral3": (
        "mistral_medium_3_5",
        {"image_token": "[IMG]", "a": "[IMG_BREAK]", "b": "[IMG_END]"},
        *("Pixtral", "Pixtral", {"patch_size": 14, "spatial_merge_size": 2}, {"size": {"longest_edge": 112}}),
    ),
}
_KINDS |= {"smolvlm": _KINDS["idefics3"], "qwen3_vl_moe": _KINDS["qwen3_vl"], "qwen3_5_moe": _KINDS["qwen3_5"]}
SEEING = list(_KINDS)
_TOWERS = {"gemma3": {"image_size": 56}, "mistral3": {"image_size": 112}}


def save_seeing(folder, family, template=None, **changes):
    """Gemma's image is longer than its sliding window."""
    stock, tokens, processor, image_processor, settings, image_settings = _KINDS[family]
    tokenizer = tiny_tokenizer(template or (FOLDER / f"{stock}.jinja").read_text(encoding="utf-8"))
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>", "extra_special_tokens": list(tokens.values())})
    tokenizer.save_pretrained(folder)
    named = {name: token for name, token in tokens.items() if name.endswith("_token")}
    _update(folder / "tokenizer_config.json", named)
    whole = {
        "vision_config": FAMILIES[family][2]["vision_config"] | _TOWERS.get(family, {}),
        "image_token_id": tokenizer.convert_tokens_to_ids(tokens["image_token"]),
        **({"mm_tokens_per_image": 16} if family == "gemma3" else {}),
    }
    family_model(family, whole, vocab_size=len(tokenizer), max_position_embeddings=2048, **changes).save_pretrained(
        folder
    )
    kinds = {"processor_class": f"{processor}Processor", "image_processor_type": f"{image_processor}ImageProcessor"}
    _update(folder / "preprocessor_config.json", kinds | image_settings)
    _update(folder / "processor_config.json", {"processor_class": kinds["processor_class"], **settings})
    return folder


def _update(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def own_processor(folder):
    """transformers' own, but for what would need torchvision: its video part, and one import of Pixtral's."""
    settings = json.loads((folder / "processor_config.json").read_text())
    image_type = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    if (name := settings.pop("processor_class")) == "PixtralProcessor":
        with patch.dict(
            sys.modules, {"transformers.models.pixtral.image_processing_pixtral": image_processing_pil_pixtral}
        ):
            from transformers.models.pixtral.processing_pixtral import PixtralProcessor as Kind
    else:
        Kind = getattr(transformers, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    image_processor = getattr(transformers, f"{image_type}Pil").from_pretrained(folder)
    with patch.object(Kind, "check_argument_for_proper_class"):
        return Kind(image_processor, tokenizer, **settings)


def own_inputs(processor, messages):
    """For the prompt that these messages, with their parts, make."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    paths = [part["path"] for message in messages for part in message["content"] if part["type"] == "image"]
    images = {"images": [[Image.open(path) for path in paths]]} if paths else {}
    return dict(processor(text=[text], **images, add_special_tokens=False, return_tensors="pt"))


def own_logprobs(model, processor, messages, reply):
    """Of the token ids `reply`, after the prompt."""
    inputs, reply = own_inputs(processor, messages), torch.tensor(reply)
    length = inputs["input_ids"].shape[1]
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        more = reply if name == "input_ids" else torch.full_like(reply, name == "attention_mask")
        inputs[name] = torch.cat([inputs[name], more[None]], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, length - 1 : -1]
    return logits.float().log_softmax(-1)[torch.arange(len(reply)), reply]


def own_reply(model, processor, messages, count):
    inputs = own_inputs(processor, messages)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :].tolist()
    stops = np.atleast_1d(model.generation_config.eos_token_id)
    return processor.tokenizer.decode([token for token in ids if token not in stops])


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), dtype=np.uint8))


def asking(*parts):
    """A user's message. A path is an image."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "path": str(each)}
        for each in parts
    ]
    return {"role": "user", "content": content}


def prompts_with_images(folder):
    """Two images of one size under the same words, one under two questions, several in a record, and none."""
    one, other, tall = (folder / f"{name}.png" for name in ("one", "other", "tall"))
    for seed, (path, size) in enumerate([(one, (100, 60)), (other, (100, 60)), (tall, (40, 130))]):
        noise(seed, size).save(path)
    said = {"role": "assistant", "content": [{"type": "text", "text": "Red"}]}
    return [
        [asking(one, "What is the colour?")],
        [asking(other, "What is the colour?")],
        [asking(one, "Is it blue?")],
        [asking("Is ", tall, " like ", one, one, "?")],
        [asking("What is red?")],
        [asking(other, "And this?"), said, asking("Or this?", tall)],
    ]
