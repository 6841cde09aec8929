"""The longest record that trains under one memory limit on the simulated accelerator, with the dry run's figure.

python -m benchmarks.longest_record [--against OTHER_CHECKOUT] [--ranks 1 2 4] [--memory BYTES]

It measures memory and not time, so a busy machine does not change it. No option for memory is given to the runs.
"""

import argparse
import json
from pathlib import Path

from benchmarks.process import run_module

# Where a search begins, in bytes of the limit for each token.
_GUESS, _GUESS_AGAINST = 1250, 5000


def _report(name: str, memory: int, ranks: int, guess: int, before: int | None, **variables: str) -> int:
    variables |= {"TORCH_SIM": "sim", "TORCH_SIM_MEMORY": ""}
    child = run_module("benchmarks.children.longest_record", ranks, memory, guess, threads=1, variables=variables)
    found = json.loads(child.checked(name).stdout.splitlines()[-1])
    growth = f"{found['tokens'] / before:.2f}" if before else ""
    cells = [name, f"{found['tokens']:,}", f"{found['too_long']:,}", growth]
    cells += [f"{found[each] / 1e6:.2f}" for each in ("peak", "dry_run")]
    print("|", " | ".join([*cells, ", ".join(found["savings"])]), "|", flush=True)
    return int(found["tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a checkout of another version, to measure on one device")
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2, 4], help="sizes of --context-parallel")
    parser.add_argument("--memory", type=int, default=2_000_000, help="bytes on each device")
    given = parser.parse_args()
    print("| Run | Longest record | Too long | Times the row above | Peak, MB | Dry run, MB | Savings |")
    print("|---|---|---|---|---|---|---|")
    before, for_each_rank = None, given.memory // _GUESS
    if given.against:
        guess, source = given.memory // _GUESS_AGAINST, str(given.against / "src")
        before = _report(given.against.name, given.memory, 1, guess, None, PYTHONPATH=source)
    for ranks in given.ranks:
        name = f"{ranks} context ranks" if ranks > 1 else "one device"
        before = _report(name, given.memory, ranks, for_each_rank * ranks, before)
        for_each_rank = before // ranks


if __name__ == "__main__":
    main()
