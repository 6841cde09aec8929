"""`tunefork predict` beside transformers' batched `generate`: greedy, in fp32, on the `question` of each record.

`generate` gets the prompts sorted by length, and each of the batch sizes. Its time leaves out loading, and ours is that
of the whole call. If the texts differ, the exit status is 1.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunefork


def _generate(args: argparse.Namespace, questions: list[str], size: int) -> tuple[float, list[str]]:
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    order = sorted(range(len(questions)), key=lambda row: len(tokenizer.encode(questions[row])))
    texts, began = [""] * len(questions), time.perf_counter()
    for start in range(0, len(order), size):
        chats = [[{"role": "user", "content": questions[row]}] for row in order[start : start + size]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=args.tokens, cache_implementation=args.cache)
        for row, new in zip(order[start:], ids[:, inputs["input_ids"].shape[1] :], strict=False):
            texts[row] = tokenizer.decode(new, skip_special_tokens=True)
    return time.perf_counter() - began, texts


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.predict", description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[25, 50, 100])
    parser.add_argument("--cache", choices=["static", "dynamic"], default="dynamic")
    args = parser.parse_args(words)
    with args.data.open() as file, tempfile.TemporaryDirectory() as folder:
        records, out = [json.loads(line) for line in islice(file, args.rows)], Path(folder, "out.jsonl")
        began = time.perf_counter()
        # First, since it tunes the allocator, from which `generate` then gains too.
        tunefork.predict(args.model, data=records, out=out, max_new_tokens=args.tokens, device="cpu", precision="fp32")
        seconds = time.perf_counter() - began
        ours = [json.loads(line)["prediction"] for line in out.read_text().splitlines()]
    print(f"tunefork: {seconds:.1f} s", flush=True)
    unlike = 0
    for size in args.batch_sizes:
        theirs, texts = _generate(args, [record["question"] for record in records], size)
        same = sum(one == other for one, other in zip(ours, texts, strict=True))
        unlike += len(texts) - same
        print(
            f"generate, {size} at once: {theirs:.1f} s, {theirs / seconds:.2f} times ours; {same} texts equal",
            flush=True,
        )
    sys.exit(bool(unlike))


if __name__ == "__main__":
    main(sys.argv[1:])
