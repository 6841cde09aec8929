"""CPT's held-out accuracy on labelled reviews, beside the same examples as a plain prompt.

python -m benchmarks.cpt_accuracy sentiment_yelp.tsv runs/cpt
"""

import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

import tunefork
from tunefork._config import ModelSettings
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Precision, choose_device
from tunefork._models.adapters.building import load_frozen_model, policy_of
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy
from tunefork._models.source import open_model_source

RECIPE = Path(__file__).parents[1] / "examples" / "cpt.yaml"
LABELS = ("negative", "positive")
TRAINED, HELD_OUT = 48, 100

Chat = list[dict[str, str]]


def read_chats(path: Path) -> list[Chat]:
    rows = [line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    return [
        [
            {"role": "user", "content": f"Is this review positive or negative?\n{review}"},
            {"role": "assistant", "content": LABELS[int(label)]},
        ]
        for review, label in rows
    ]


@torch.no_grad()
def count_right(policy: Policy, tokenizer: Any, chats: list[Chat], before: list[int], earlier: Chat) -> int:
    """The answer is the likelier label. `before` is tokens to put in front, and `earlier` is turns."""
    sequences = []
    for question, _ in chats:
        asked = before + tokenizer.apply_chat_template([*earlier, question], add_generation_prompt=True)["input_ids"]
        for label in LABELS:
            ids = np.array(asked + tokenizer.encode(label, add_special_tokens=False), dtype=np.int32)
            sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(asked)))
    policy.patches.use([FastPath.HEAD, FastPath.FOREST])
    scores = torch.stack([each.sum() for each in policy(sequences).split([each.target_count for each in sequences])])
    answers = scores.view(-1, len(LABELS)).argmax(dim=1).tolist()
    return sum(LABELS[answer] == reply["content"] for answer, (_, reply) in zip(answers, chats, strict=True))


def main(reviews: Path, out: Path) -> None:
    chats = read_chats(reviews)
    trained, held_out = chats[:TRAINED], chats[-HELD_OUT:]
    records = [{"messages": chat} for chat in trained]
    tunefork.sft(**yaml.safe_load(RECIPE.read_bytes()), data=records, out=out, device="cpu", precision="fp32")

    context, source = tunefork.Run(out).info["adapter"]["context"], open_model_source(ModelSettings(model=str(out)))
    device, fp32 = choose_device("cpu").value, Precision("fp32")
    model = load_frozen_model(source, device, fp32)
    base, turns = model.get_base_model(), [turn for row in context["rows"] for turn in trained[row]]
    ways: dict[str, tuple[Any, list[int], Chat]] = {
        "tuned context": (model, [], []),
        "untuned context": (base, context["token_ids"], []),
        "examples as earlier turns": (base, [], turns),
        "no examples": (base, [], []),
    }
    print(f"{sum(reply['content'] == LABELS[1] for _, reply in held_out)} of {HELD_OUT} are {LABELS[1]}")
    for name, (each, before, earlier) in ways.items():
        right = count_right(policy_of(each, device, fp32), source.tokenizer, held_out, before, earlier)
        print(f"{name}: {right} of {HELD_OUT} right", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
