"""Teach a small model to answer like a lighthouse keeper, and show its answer before and after."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import tunefork

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).with_name("lighthouse.jsonl")
QUESTION = "What do bees make?"  # No record asks this.
MAX_NEW_TOKENS = 80


def answer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    reply = tokens[0, prompt["input_ids"].shape[1] :]
    ending = "" if reply[-1] == tokenizer.eos_token_id else " [cut off]"
    return tokenizer.decode(reply, skip_special_tokens=True) + ending


def main() -> None:
    before = answer(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), AutoTokenizer.from_pretrained(MODEL))
    print(f"Question: {QUESTION}\n\nBefore: {before}\n", flush=True)

    run = tunefork.sft(model=MODEL, data=DATA, out="runs/demo", overwrite=True, epochs=2, lr=1e-3)

    # The result is an ordinary peft model.
    print(f"\nAfter: {answer(run.load_model('cpu', 'fp32'), run.load_tokenizer())}")


if __name__ == "__main__":
    main()
