"""Takes published models through sft, eval, dpo, grpo, export and llama.cpp, by the command line alone.

`make test-real` runs it. It downloads the models, needs llama-server on the PATH, and fails if any step does.
"""

import json
import math
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tunefork._export.gguf.engines import llama_server

MODELS = ["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
FACTS = {"France": ("Paris", "Lyon"), "Japan": ("Tokyo", "Osaka"), "Peru": ("Lima", "Cusco"), "Italy": ("Rome", "Pisa")}
QUESTION = "What is the capital of {}?"
BRIEFLY = "--steps 2 --batch-size 2"


def tunefork(folder, line):
    """Gives what the command prints."""
    began, command = time.monotonic(), [sys.executable, "-m", "tunefork", *shlex.split(line)]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(f"{time.monotonic() - began:4.0f} s  tunefork {line}", flush=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def write_records(folder):
    with (folder / "facts.jsonl").open("w") as facts, (folder / "pairs.jsonl").open("w") as pairs:
        for country, (right, wrong) in FACTS.items():
            print(json.dumps({"prompt": QUESTION.format(country), "completion": f"{right}."}), file=facts)
            print(json.dumps({"prompt": QUESTION.format(country), "chosen": right, "rejected": wrong}), file=pairs)


def check_model(model, folder):
    write_records(folder)
    tunefork(folder, f"sft --model {model} --data facts.jsonl {BRIEFLY} --out sft")
    scores = json.loads(tunefork(folder, "eval sft --data facts.jsonl --json"))
    tuned, base = (scores[name]["loss"] for name in ("model", "base"))
    assert tuned < base < math.inf, scores
    tunefork(folder, f"dpo --model sft --data pairs.jsonl {BRIEFLY} --out dpo")
    sampling = "--reward 'pattern:^The' --group-size 4 --max-new-tokens 8"
    tunefork(folder, f"grpo --model dpo --data facts.jsonl {sampling} {BRIEFLY} --out grpo")
    exported = json.loads(tunefork(folder, "export grpo --format gguf --out gguf --json"))
    question = QUESTION.format("France")
    expected = tunefork(folder, f"chat grpo --prompt '{question}' --max-new-tokens 8 --precision fp32").strip()
    with llama_server(shlex.split(exported["serve"][0])) as server:
        answer = server.ask("/v1/chat/completions", messages=[{"role": "user", "content": question}], max_tokens=8)
    served = answer["choices"][0]["message"]["content"].strip()
    assert served == expected, (served, expected)
    print(f"{model}: sft took the loss from {base:.3f} to {tuned:.3f}. In {exported['quantize']}, llama.cpp's mean gap")
    print(f"in log-probability is {exported['logprob_gap']:.4f}, and it gives chat's reply: {served!r}", flush=True)


if __name__ == "__main__":
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on the PATH. Install llama.cpp, which is on conda-forge.")
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            check_model(name, Path(scratch))
