"""The process in which math-verify compares answers. sympy can compute without end, and only a process can be ended.

It runs as a script. Each line of stdin is an answer and a completion, in JSON, and gets one line of stdout.
"""

import faulthandler
import json
import logging
import os
import re
import sys
from typing import Any


def _expressions(text: str) -> list[Any]:
    from math_verify import parse

    text = re.sub(r"(?<=\d)[eE]([-+]?\d+)", lambda match: rf"\times 10^{{{int(match[1])}}}", text.strip())
    # Bare LaTeX would be searched for its last plain number.
    if not re.search(r"\$|\\boxed|\\[(\[]|(?<![\\{a-z])[A-Za-z]{2,} ", text + " "):
        text = rf"\boxed{{{text.removesuffix('.')}}}"
    return list(parse(text, parsing_timeout=None))


def _is_equal(answer: str, completion: str) -> bool:
    from math_verify import verify

    gold = _expressions(answer)
    # It rounds to 6 decimals, which would make all small numbers equal.
    is_small = re.search(r"\.00|\d[eE]-|10\^\{?-", answer + completion)
    return bool(verify(gold, _expressions(completion), float_rounding=30 if is_small else 6, timeout_seconds=None))


def main(seconds: float) -> None:
    logging.disable(logging.WARNING)
    _is_equal("1", r"\frac{2}{2}")  # Imports and warms the parser outside the time limit.
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for line in sys.stdin:
            # Its thread needs no GIL, which a long multiplication would hold.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            verdict = _is_equal(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
