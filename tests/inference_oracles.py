"""What transformers alone makes of a conversation, for the tests of `eval` and `chat`."""

import torch
from peft import PeftModel
from tiny import tiny_tokenizer, uneven_pairs, uneven_records
from transformers import AutoModelForCausalLM

CPU = {"device": "cpu", "precision": "fp32"}
RECORDS, PAIRS = uneven_records(7), uneven_pairs(7)
TOKENIZER = tiny_tokenizer()


def loaded(folder, run=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return (PeftModel.from_pretrained(model, run.model_path, torch_device="cpu") if run else model).eval()


def user(text):
    return {"role": "user", "content": text}


def asking(*messages):
    return TOKENIZER.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"]


def generated(model, ids, most, stop=2):
    new = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=most, do_sample=False, eos_token_id=stop)
    return TOKENIZER.decode(new[0, len(ids) :]).removesuffix(TOKENIZER.eos_token)
