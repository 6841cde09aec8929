"""The time to prepare one conversation of 600 messages, beside the same messages as 60 conversations."""

import os
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from tunefork._data import Options, Tokeniser, load_sources
from tunefork._data.in_memory import RECORDS_FILE, spill
from tunefork._data.sources import open_data_source

_MESSAGES, _CONVERSATIONS, _REPEATS = 600, 60, 5


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokeniser = Tokeniser(AutoTokenizer.from_pretrained(model), (), Options())
    texts = (
        f"This is message {index}, " + "and it goes on about one thing and another. " * 5 for index in range(_MESSAGES)
    )
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    best = {}
    for size in (_MESSAGES // _CONVERSATIONS, _MESSAGES) * _REPEATS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TUNEFORK_CACHE"] = folder
            records = [{"messages": messages[start : start + size]} for start in range(0, _MESSAGES, size)]
            source, began = open_data_source(str(spill(records, Path(folder)) / RECORDS_FILE)), time.perf_counter()
            tokens = load_sources([source], tokeniser).counts.trained_tokens
            best[size] = min(best.get(size, (float("inf"), 0)), (time.perf_counter() - began, tokens))
    for size, (seconds, tokens) in best.items():
        print(f"{_MESSAGES // size} x {size} messages: {seconds:.2f} s, {tokens:,} trained tokens")
    print(f"ratio: {best[_MESSAGES][0] / best[_MESSAGES // _CONVERSATIONS][0]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
