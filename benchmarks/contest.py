"""Run a workload with tunefork and with TRL in turn, whatever its training method."""

import json
import sys
from dataclasses import dataclass, field
from typing import Any, Protocol

from benchmarks.process import run_module
from benchmarks.search import TrlSettings, search
from benchmarks.trial import Trial

TUNEFORK, TRL_BEST, TRL_DEFAULTS = "tunefork", "TRL, best", "TRL, defaults"


class Workload(Protocol):
    precision: str
    device_type: str
    threads: int

    def run_tunefork(self) -> Trial: ...

    def run_trl(self, settings: TrlSettings | None, time_limit: float | None = None) -> Trial:
        """With no settings, TRL runs on its defaults."""


@dataclass
class Contest:
    trials: dict[str, list[Trial]]
    matmul_rates: list[dict[str, Any]] = field(default_factory=list)

    @property
    def sound(self) -> bool:
        """TRL's defaults may fail, for want of memory above all; no run that ends may disagree."""
        runs = [(name, trial) for name, trials in self.trials.items() for trial in trials]
        return not any(trial.disagreement if name == TRL_DEFAULTS else trial.problem for name, trial in runs)


def search_trl(work: Workload) -> dict[TrlSettings, Trial]:
    reference = _announced("tunefork, for its losses", work.run_tunefork())

    def run(settings: TrlSettings, time_limit: float | None) -> Trial:
        return _announced(
            f"TRL, {settings}", work.run_trl(settings, time_limit).checked_against(reference, work.precision)
        )

    return search(run)


def alternate(work: Workload, peers: dict[str, TrlSettings | None], repeats: int) -> Contest:
    """Each round runs every side once, so that a slow spell of the machine falls on all of them."""
    contest = Contest({name: [] for name in [TUNEFORK, *peers]})
    for repeat in range(1, repeats + 1):
        contest.matmul_rates.append(_matmul_rate(work))
        reference = _announced(f"{repeat}/{repeats} {TUNEFORK}", work.run_tunefork())
        contest.trials[TUNEFORK].append(reference)
        for name, settings in peers.items():
            if not any(trial.failure for trial in contest.trials[name]):
                trial = work.run_trl(settings).checked_against(reference, work.precision)
                contest.trials[name].append(_announced(f"{repeat}/{repeats} {name}", trial))
    return contest


def _matmul_rate(work: Workload) -> dict[str, Any]:
    child = run_module("benchmarks.children.matmul_rate", work.device_type, work.precision, threads=work.threads)
    return json.loads(child.checked("Measuring the matmul rate").stdout)


def _announced(name: str, trial: Trial) -> Trial:
    print(f"{name}: {trial.problem or f'{trial.seconds:.1f} s'}", file=sys.stderr)
    return trial
