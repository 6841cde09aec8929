"""Teach SmolLM2-135M-Instruct to use a calculator: SFT shows it how to call, and GRPO teaches it what to ask.

    python examples/calculator.py --seed 0 --out runs/calculator

This file is also the tools file. Its problems are model-written.
"""

import argparse
import ast
import json
import operator
import random
from pathlib import Path

import tunefork

__all__ = ["calculate"]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
# SFT sees these, and the first story for each operation. GRPO and the held-out problems have both stories.
SUMS = {
    "+": "What is {} plus {}?",
    "-": "What is {} minus {}?",
    "*": "What is {} times {}?",
    "/": "What is {} over {}?",
}
STORIES = {
    "+": [
        "A ferry has {} people on deck and {} below. How many in all?",
        "I had {} stamps and got {} more. How many now?",
    ],
    "-": [
        "A tank holds {} litres, and {} leak out. How many are left?",
        "Of {} seats, {} are taken. How many are free?",
    ],
    "*": [
        "There are {} crates of {} lemons each. How many lemons?",
        "A loom weaves {} rows a day. How many in {} days?",
    ],
    "/": ["{} coins are shared among {} sailors. How many for each?", "{} eggs go into boxes of {}. How many boxes?"],
}


def calculate(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: As in 2 + 3.
    """

    def value(node: ast.expr) -> float:
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError("use numbers and + - * / only")

    # Never `eval` what a model writes.
    return f"{value(ast.parse(expression.strip(), mode='eval').body):.10g}"


def problem(chance: random.Random, is_shown: bool) -> tuple[str, str]:
    """A question, and the expression that answers it."""
    sign, first, second = chance.choice("+-*/"), chance.randint(120, 999), chance.randint(12, 99)
    first *= second if sign == "/" else 1
    wording = chance.choice([SUMS[sign], STORIES[sign][0]] if is_shown else STORIES[sign])
    return wording.format(first, second), f"{first} {sign} {second}"


def demonstration(question: str, expression: str) -> dict[str, object]:
    call, result = {"name": "calculate", "arguments": {"expression": expression}}, calculate(expression)
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": f"It is {result}."},
        ]
    }


def main(seed: int, out: Path, rollout_lag: int, resample: int) -> None:
    chance = random.Random(0)
    stories = [
        {"prompt": question, "answer": calculate(sum_)}
        for question, sum_ in dict(problem(chance, is_shown=False) for _ in range(300)).items()
    ]
    files = {
        "test": stories[:64],
        "train": stories[64:],
        "sft": [demonstration(*problem(chance, is_shown=True)) for _ in range(96)],
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    def report(stage: str, model: str | Path) -> None:
        result = tunefork.predict(
            model,
            data=out / "test.jsonl",
            tools=__file__,
            metric="number",
            max_new_tokens=96,
            out=out / f"{stage}-replies.jsonl",
        )
        print(f"{stage}: {result['metrics']['number']:.0%} of the held-out problems", flush=True)

    report("base", MODEL)
    shown = tunefork.sft(model=MODEL, data=out / "sft.jsonl", tools=__file__, lr=1e-3, seed=seed, out=out / "sft")
    report("sft", shown.path)
    practised = tunefork.grpo(
        model=shown.path,
        data=out / "train.jsonl",
        tools=__file__,
        reward="number",
        max_new_tokens=96,
        batch_size=8,
        group_size=4,
        steps=10,
        lr=5e-5,
        schedule="constant",
        rollout_lag=rollout_lag,
        resample=resample,
        seed=seed,
        out=out / "grpo",
    )
    report("grpo", practised.path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rollout-lag", type=int, default=0)
    parser.add_argument("--resample", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/calculator"))
    main(**vars(parser.parse_args()))
