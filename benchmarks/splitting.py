"""Time and peak memory of `split` on generated records, at a size and at ten times that.

python benchmarks/splitting.py --rows 100000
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
from itertools import accumulate
from pathlib import Path

# The share of the records that are variants of one text. Over a tenth, its wording counts as a template.
_CLUSTERS = (0, 0.09, 0.5)
_WORDS = [f"w{number}" for number in range(30_000)]
_ZIPF = list(accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def _write_rows(path: Path, count: int, cluster: float) -> None:
    """Of the records outside the cluster, a tenth are variants of the one before."""
    chance = random.Random(0)
    common = words = chance.choices(_WORDS, k=45)
    with path.open("w") as file:
        for row in range(count):
            if (draw := chance.random()) < cluster + (1 - cluster) / 10:
                words = list(common if draw < cluster else words)
                words[chance.randrange(len(words))] = str(row)
            else:
                words = chance.choices(_WORDS, cum_weights=_ZIPF, k=chance.randint(20, 70))
            file.write(json.dumps({"prompt": " ".join(words), "completion": f"The answer is {row}."}) + "\n")


def _peak_megabytes() -> int:
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def _split(data: Path) -> dict[str, float]:
    """The imports are measured apart, since they do not grow with the data."""
    import tunefork
    import tunefork._split.splitting

    imported, began, cpu = _peak_megabytes(), time.perf_counter(), time.process_time()
    result = tunefork.split(data=data, out=data.with_name("out"))
    return {
        "wall_seconds": round(time.perf_counter() - began, 2),
        "cpu_seconds": round(time.process_time() - cpu, 2),
        "import_megabytes": imported,
        "peak_megabytes": _peak_megabytes(),
        "largest_group": result["groups"]["largest"],
        "load": round(os.getloadavg()[0], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--split", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.split:
        print(json.dumps(_split(arguments.split)))
        return
    for cluster in _CLUSTERS:
        for rows in (arguments.rows, 10 * arguments.rows):
            with tempfile.TemporaryDirectory() as folder:
                _write_rows(data := Path(folder, "rows.jsonl"), rows, cluster)
                figures = json.loads(subprocess.check_output([sys.executable, __file__, "--split", str(data)]))
            print(json.dumps({"rows": rows, "cluster": cluster, **figures}), flush=True)


if __name__ == "__main__":
    main()
