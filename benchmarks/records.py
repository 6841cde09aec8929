"""The records of a benchmark: the top of a file, or generated ones."""

import json
import random
from pathlib import Path
from typing import Any

from benchmarks.process import BenchmarkError

# After a space, each is one token in common vocabularies.
_WORDS = ("river", "house", "window", "quiet", "seven", "garden", "travel", "bright", "winter", "engine", "water")


def generated_records(words_by_column: dict[str, int], rows: int) -> list[dict[str, str]]:
    chance = random.Random(0)
    return [
        {column: " ".join(chance.choices(_WORDS, k=count)) for column, count in words_by_column.items()}
        for _ in range(rows)
    ]


def image_records(words_by_column: dict[str, int], rows: int, questions: int, folder: Path) -> list[dict[str, str]]:
    """In a random order, as a shuffled epoch has them, so an image's questions seldom share a step."""
    from PIL import Image

    chance, records = random.Random(0), generated_records(words_by_column, rows)
    for row, record in enumerate(records):
        record["image"] = str(folder / f"{row // questions}.jpg")
        if not row % questions:
            Image.frombytes("RGB", (640, 480), chance.randbytes(3 * 640 * 480)).save(record["image"])
    chance.shuffle(records)
    return records


def first_records(data: Path, rows: int) -> list[Any]:
    try:
        text = data.read_text(encoding="utf-8-sig").strip()
        lines = [line for line in text.split("\n") if line.strip()][:rows]
        records = json.loads(text) if text.startswith("[") else [json.loads(line) for line in lines]
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"Cannot read {data} as JSON or JSON Lines: {error}") from None
    if len(records) < rows:
        raise BenchmarkError(f"{data} has {len(records)} records; ask for no more with --rows.")
    return records[:rows]
