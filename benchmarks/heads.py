"""`classify` beside transformers' Trainer, and `embed` and `rerank` beside sentence-transformers, on a CPU.

python -m benchmarks.heads --data banking77_train.csv [classify] [embed] [rerank] [memory]

Both sides train all weights on the same records, each in a process of its own, with the same threads and allocator. The
first two steps are not timed. The peer has fused AdamW, no dropout unless --dropout is given, and where it can,
batches of like length. `memory` compares a step of 1,024 pairs with one of 64. `pairs` only writes the pairs, to --out.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.workload import AS_TUNEFORK_ON_A_CPU

_EMBEDDER, _RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_MODELS = {"classify": _EMBEDDER, "embed": _EMBEDDER, "rerank": _RERANKER}
_BATCH_SIZES = {"classify": 32, "embed": 64, "rerank": 16}
_UNTIMED_STEPS = 2


def records_of(path: Path, method: str) -> list[dict[str, Any]]:
    """Shuffled. A pair is two queries of one intent, and a reranker's has one of another intent as its negative."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]
    chance, by_intent = random.Random(0), defaultdict(list)
    chance.shuffle(rows)
    if method == "classify":
        return rows
    for row in rows:
        by_intent[row["label"]].append(row["text"])
    pairs = []
    for intent, texts in by_intent.items():
        others = [row["text"] for row in rows if row["label"] != intent]
        for query, positive in zip(texts[::2], texts[1::2], strict=False):
            pairs.append(
                {"query": query, "positive": positive}
                | ({"negative": chance.choice(others)} if method == "rerank" else {})
            )
    chance.shuffle(pairs)
    return pairs


def _ours(
    method: str, records: list[dict[str, Any]], batch_size: int, asked: argparse.Namespace, out: str
) -> list[float]:
    import tunefork

    ends: list[float] = []
    settings = {"model": _MODELS[method], "adapter": "none", "device": "cpu", "precision": asked.precision}
    train = getattr(tunefork, method)
    train(
        data=records, batch_size=batch_size, out=out, callbacks=lambda _: ends.append(time.perf_counter()), **settings
    )
    return ends


def _peers(
    method: str, records: list[dict[str, Any]], batch_size: int, asked: argparse.Namespace, out: str
) -> list[float]:
    import sentence_transformers as st
    import torch
    import transformers
    from datasets import Dataset
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    common = {"output_dir": out, "use_cpu": True, "bf16": asked.precision == "bf16", "optim": "adamw_torch_fused"}
    common |= {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    name, model = _MODELS[method], None
    if method == "classify":
        tokenizer, labels = (
            transformers.AutoTokenizer.from_pretrained(name),
            sorted({each["label"] for each in records}),
        )
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels))
        data = Dataset.from_list(
            [{**tokenizer(each["text"]), "label": labels.index(each["label"])} for each in records]
        )
        arguments = transformers.TrainingArguments(
            per_device_train_batch_size=batch_size, train_sampling_strategy="group_by_length", **common
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    elif method == "embed":
        model = st.SentenceTransformer(name, device="cpu")
        arguments = st.SentenceTransformerTrainingArguments(per_device_train_batch_size=batch_size, **common)
        trainer = st.SentenceTransformerTrainer(
            model, arguments, Dataset.from_list(records), loss=MultipleNegativesRankingLoss(model)
        )
    else:
        model = st.CrossEncoder(name, device="cpu")
        sides = {"positive": 1.0, "negative": 0.0}
        pairs = [
            {"query": each["query"], "text": each[side], "label": label}
            for each in records
            for side, label in sides.items()
        ]
        arguments = st.CrossEncoderTrainingArguments(per_device_train_batch_size=2 * batch_size, **common)
        trainer = st.CrossEncoderTrainer(model, arguments, Dataset.from_list(pairs), loss=BinaryCrossEntropyLoss(model))
    for module in () if asked.dropout else model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    trainer.add_callback(Clock())
    trainer.train()
    return ends


def _child(asked: argparse.Namespace) -> None:
    side, method, batch_size, steps = asked.child
    records = records_of(asked.data, method)[: int(batch_size) * int(steps)]
    with tempfile.TemporaryDirectory() as out:
        ends = (_ours if side == "ours" else _peers)(method, records, int(batch_size), asked, out)[_UNTIMED_STEPS - 1 :]
    seconds = (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else None
    print(json.dumps({"seconds": seconds, "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}))


def _measured(*child: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.heads", *sys.argv[1:], "--child", *map(str, child)]
    done = subprocess.run(command, env=os.environ | AS_TUNEFORK_ON_A_CPU, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*_MODELS, "memory", "pairs"])
    parser.add_argument("--data", type=Path, required=True, help="A file of BANKING77.")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--dropout", action="store_true", help="Leave the peer's dropout on, as its defaults do.")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.child:
        return _child(asked)
    for part in asked.parts:
        if part == "pairs":
            asked.out.write_text("".join(json.dumps(each) + "\n" for each in records_of(asked.data, "embed")))
        elif part == "memory":
            small, large = (_measured("ours", "embed", *each)["megabytes"] for each in ((64, 4), (1024, 1)))
            print(f"embed: {small} MB at 64 pairs, {large} MB at 1,024: {large / small:.2f} times", flush=True)
        else:
            ours, peer = (_measured(side, part, _BATCH_SIZES[part], asked.steps) for side in ("ours", "peer"))
            print(f"{part}: ours {ours}, the peer {peer}: {peer['seconds'] / ours['seconds']:.2f} times", flush=True)


if __name__ == "__main__":
    main()
