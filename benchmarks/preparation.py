"""Time and memory of preparing generated rows, on a first start and on a second.

python benchmarks/preparation.py --rows 100000 1000000
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_WORDS = ("river", "copper", "window", "quiet", "seven", "garden", "travel", "bright", "winter", "engine")


def _write_rows(path: Path, count: int) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for row in range(count):
            words = chance.choices(_WORDS, k=chance.randint(3, 9))
            record = {"prompt": f"Sort list {row}: {' '.join(words)}", "completion": " ".join(sorted(words))}
            file.write(json.dumps(record) + "\n")


def _prepare(model: str, data: Path) -> dict[str, float]:
    """All that a run does before it loads weights. Imports are timed apart, since they do not grow with the data."""
    began = time.perf_counter()
    import tunefork._models.source  # noqa: F401
    from tunefork._config import DataSettings
    from tunefork._job.job import open_job
    from tunefork._job.tokenised import tokenise

    imported, cpu = time.perf_counter(), time.process_time()
    dataset = tokenise(open_job(DataSettings.model_validate({"model": model, "data": data}), "replies"), "replies").data
    assert dataset.fingerprint
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "import_seconds": round(imported - began, 1),
        "wall_seconds": round(time.perf_counter() - imported, 1),
        "cpu_seconds": round(time.process_time() - cpu, 1),
        "peak_megabytes": round(peak / 1e6),
        "tokens": dataset.counts.tokens,
        "load": round(os.getloadavg()[0], 1),
    }


def _measure(model: str, rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data, cache = Path(folder, "rows.jsonl"), Path(folder, "cache")
        _write_rows(data, rows)
        for start in ("first", "second"):
            command = [sys.executable, __file__, "--model", model, "--prepare", str(data)]
            figures = json.loads(subprocess.check_output(command, env={**os.environ, "TUNEFORK_CACHE": str(cache)}))
            size = round(sum(file.stat().st_size for file in cache.rglob("*")) / 1e6)
            print(json.dumps({"rows": rows, "start": start, **figures, "cache_megabytes": size}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.prepare:
        print(json.dumps(_prepare(arguments.model, arguments.prepare)))
        return
    for rows in arguments.rows:
        _measure(arguments.model, rows)


if __name__ == "__main__":
    main()
