"""Go on with the search for TRL's best in this one process, which spares each candidate the imports.

What has been tried is kept in a file. A candidate stands there as unfinished while it runs, so that if it ends the
process, the parent can say how and start another.
"""

import gc
import json
import sys
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.children.trl_metrics import StepLog, TimeIsUp
from benchmarks.children.trl_run import train
from benchmarks.search import SLOWER, UNFINISHED, read_tried, search, write_tried
from benchmarks.trial import Trial
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Workload

_WARM_UP_SECONDS = 2


def _trial(work: Workload, settings: TrlSettings, time_limit: float | None) -> Trial:
    gc.collect()  # A trainer holds its model in reference cycles.
    if work.device_type not in ("cpu", "mps"):
        torch.zeros(1, device=work.device_type)  # The allocator has no statistics before its first use.
        torch.accelerator.reset_peak_memory_stats()
    log = StepLog(work.trl_metrics, time_limit)
    with suppress(TimeIsUp):
        train(work, settings, log)
        return Trial(log.lines)
    return Trial(failure=SLOWER)


def go_on(work: Workload, reference: Trial, path: Path) -> None:
    tried = read_tried(path)
    earlier = len(tried)

    def run(settings: TrlSettings, time_limit: float | None) -> Trial:
        if settings not in tried:
            write_tried(path, tried | {settings: UNFINISHED})
            if len(tried) == earlier:  # Or this candidate alone would pay for all that a process sets up once.
                _trial(work, settings, _WARM_UP_SECONDS)
            tried[settings] = work.checked(_trial(work, settings, time_limit), reference)
            write_tried(path, tried)
        return tried[settings]

    search(work.method, run)


if __name__ == "__main__":
    go_on(Workload.from_json(sys.argv[1]), Trial(json.loads(sys.argv[2])), Path(sys.argv[3]))
