"""Run a workload with tunefork and with TRL in turn, whatever its training method."""

import json
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.process import run_module
from benchmarks.search import UNFINISHED, Tried, read_tried, write_tried
from benchmarks.trial import Trial
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Workload

TUNEFORK, TRL_BEST, TRL_DEFAULTS = "tunefork", "TRL, best", "TRL, defaults"


@dataclass
class Contest:
    trials: dict[str, list[Trial]]
    matmul_rates: list[dict[str, Any]] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        """TRL's defaults may fail, for want of memory above all; no run that ends may disagree."""
        runs = [(name, trial) for name, trials in self.trials.items() for trial in trials]
        return not any(trial.disagreement if name == TRL_DEFAULTS else trial.problem for name, trial in runs)


def search_trl(work: Workload, reference: Trial | None = None) -> Tried:
    """A candidate that ends the search's process is marked with the cause, and a new process goes on.

    Candidates take the first step, or all of them if tunefork's whole run is given as the `reference`.
    """
    path = work.folder / "tried.json"
    if reference is None:
        work = replace(work, most_steps=1)
        reference = _announced("tunefork's first step, to check TRL's against", work.run_tunefork())
    write_tried(path, {})
    while True:
        job = work.to_json(), json.dumps(reference.steps), path
        child = run_module("benchmarks.children.trl_search", *job, threads=work.threads, variables=work.trl_variables)
        tried = read_tried(path)
        if UNFINISHED not in tried.values():
            child.checked("The search for TRL's best")
            return tried
        last, _ = tried.popitem()
        write_tried(path, tried | {last: _announced(f"TRL, {last}", Trial(failure=child.failure))})


def alternate(work: Workload, peers: dict[str, TrlSettings | None], repeats: int, with_matmul_rates: bool) -> Contest:
    """Each round runs every side once, so that a slow spell of the machine falls on all of them."""
    contest = Contest({name: [] for name in [TUNEFORK, *peers]})
    for repeat in range(1, repeats + 1):
        if with_matmul_rates:
            contest.matmul_rates.append(matmul_rate(work.device_type, work.precision, work.threads))
        reference = _announced(f"{repeat}/{repeats} {TUNEFORK}", work.run_tunefork())
        contest.trials[TUNEFORK].append(reference)
        for name, settings in peers.items():
            if not any(trial.failure for trial in contest.trials[name]):
                trial = work.checked(work.run_trl(settings), reference)
                contest.trials[name].append(_announced(f"{repeat}/{repeats} {name}", trial))
    return contest


def matmul_rate(device_type: str, precision: str, threads: int) -> dict[str, Any]:
    child = run_module("benchmarks.children.matmul_rate", device_type, precision, threads=threads)
    return json.loads(child.checked("Measuring the matmul rate").stdout)


def _announced(name: str, trial: Trial) -> Trial:
    print(f"{name}: {trial.problem or f'{trial.seconds:.1f} s'}", file=sys.stderr)
    return trial
