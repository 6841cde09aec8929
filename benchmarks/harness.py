"""`eval --benchmark` beside lm-evaluation-harness's own `hf` model, in fp32 on the CPU with the same threads.

The task asks for the intent of a Banking77 query, among four, after five shots that all questions share. `hf` tries
each batch size on the first questions, and takes the fastest. Both times leave out loading, and ours with it is shown
too. A generating task on the first questions follows. If the scores or its texts differ, the exit status is 1.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from tunefork._config import ModelSettings
from tunefork._config.inference import InferenceSettings
from tunefork._core.kept import KeptAnswers
from tunefork._evaluation.benchmarks.harness import Harness
from tunefork._evaluation.benchmarks.model import ForestModel
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._job.hardware import take_hardware
from tunefork._models.source import open_model_source

_SHOTS, _LETTERS = 5, "ABCD"


def _write_tasks(args: argparse.Namespace, folder: Path) -> tuple[str, str]:
    """The one that chooses, and the one that generates."""
    with args.data.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"].strip(), row["category"].replace("_", " ")) for row in csv.DictReader(file)]
    chance, intents, documents = random.Random(0), sorted({intent for _, intent in rows}), []
    for text, intent in chance.sample(rows, _SHOTS + args.questions):
        choices, gold = chance.sample([each for each in intents if each != intent], 3), chance.randrange(4)
        choices.insert(gold, intent)
        if args.letters:
            text += "".join(f"\n{letter}. {choice}" for letter, choice in zip(_LETTERS, choices, strict=True))
        documents.append({"text": text, "choices": list(_LETTERS) if args.letters else choices, "gold": gold})
    files = {"train": folder / "train.jsonl", "test": folder / "test.jsonl"}
    for path, own in zip(files.values(), (documents[:_SHOTS], documents[_SHOTS:]), strict=True):
        path.write_text("".join(json.dumps(each) + "\n" for each in own))
    task = {
        "task": "banking77",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {name: str(path) for name, path in files.items()}, "cache_dir": str(folder)},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": _SHOTS,
        "doc_to_text": "Query: {{text}}\nIntent:",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    generating = {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n\n", "Query:"], "max_gen_toks": 32},
    }
    (folder / "choosing.yaml").write_text(json.dumps(task))
    (folder / "generating.yaml").write_text(json.dumps(task | generating))
    return str(folder / "choosing.yaml"), str(folder / "generating.yaml")


def _texts(harness: Harness, model: Any) -> list[str]:
    return [each["filtered_resps"][0] for each in harness.run(model)["samples"]["banking77"]]


def _timed(harness: Harness, model: Any) -> tuple[float, dict[str, float], list[float]]:
    began = time.perf_counter()
    results = harness.run(model)
    seconds = time.perf_counter() - began
    scores = {metric: results["results"]["banking77"][f"{metric},none"] for metric in ("acc", "acc_norm")}
    return seconds, scores, [value for each in results["samples"]["banking77"] for value, _ in each["filtered_resps"]]


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.harness", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="banking77_test.csv")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=32)
    parser.add_argument("--replies", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument(
        "--letters", action="store_true", help="list the choices and score a letter, which `hf` does in one pass"
    )
    args = parser.parse_args(words)
    source = open_model_source(ModelSettings(model=args.model))
    with (
        tempfile.TemporaryDirectory() as folder,
        take_hardware(InferenceSettings(device="cpu", precision="fp32"), source, alone=True) as hardware,
    ):
        choosing, generating = _write_tasks(args, Path(folder))
        settings = BenchmarkSettings(benchmark=[choosing])
        harness, kept = Harness(settings), KeptAnswers("benchmarks", folder)
        began = time.perf_counter()
        model = ForestModel(source, hardware, kept, settings, new_tokens=0)
        print(f"{torch.get_num_threads()} threads; fast paths: {', '.join(sorted(model.loaded.policy.fast_paths))}")
        loading = time.perf_counter() - began
        seconds, scores, ours = _timed(harness, model)
        print(f"tunefork: {seconds:.2f} s, and {loading:.1f} s to load; {scores}", flush=True)

        hf = HFLM(args.model, dtype="float32", device="cpu")
        # As many questions as fill the largest batch.
        few = max(args.batch_sizes) if args.letters else -(-max(args.batch_sizes) // 4)
        trial, times = Harness(settings.model_copy(update={"benchmark_limit": few})), {}
        hf.model(torch.zeros(1, 8, dtype=torch.int64))  # Or the first size would pay for reading the weights.
        for size in args.batch_sizes:
            hf.batch_size_per_gpu = size
            times[size] = _timed(trial, hf)[0] if len(args.batch_sizes) > 1 else 0
        hf.batch_size_per_gpu = best = min(times, key=times.__getitem__)
        their_seconds, their_scores, theirs = _timed(harness, hf)

        writing = Harness(BenchmarkSettings(benchmark=[generating], benchmark_limit=args.replies))
        texts = _texts(writing, ForestModel(source, hardware, kept, settings, writing.new_tokens))
        same = sum(one == other for one, other in zip(texts, _texts(writing, hf), strict=True))
        kept.forget()
    print(f"{same} of {len(texts)} generated texts are equal; the first is {texts[0]!r}")
    print(f"hf, {best} at once: {their_seconds:.2f} s; {their_scores}")
    print("its trials: " + ", ".join(f"{value:.2f} s at {size}" for size, value in times.items()))
    print(f"largest log-likelihood gap: {max(abs(one - other) for one, other in zip(ours, theirs, strict=True)):.1e}")
    print(
        f"{their_seconds / seconds:.1f} times its speed, or {their_seconds / (seconds + loading):.1f} with our loading"
    )
    sys.exit(scores != their_scores or same < len(texts))


if __name__ == "__main__":
    main(sys.argv[1:])
