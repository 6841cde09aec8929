"""The search for TRL's fastest settings.

It starts from the likely best, and climbs each of the method's ladders for as long as every rung is a new best. A
candidate takes the first step only, and is stopped once it has used more time than the best so far. One that fails, or
whose work is not tunefork's, is never chosen. Checkpointing repeats the forward pass, so it is tried only where memory
ran out.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.methods import Method
from benchmarks.process import OUT_OF_MEMORY
from benchmarks.trial import Trial
from benchmarks.trl_settings import TrlSettings

Tried = dict[TrlSettings, Trial]
SLOWER = "stopped: slower than the best so far"
UNFINISHED = Trial(failure="unfinished")


def fastest(tried: Mapping[TrlSettings, Trial]) -> TrlSettings | None:
    sound = [settings for settings, trial in tried.items() if not trial.problem]
    return min(sound, key=lambda settings: tried[settings].seconds, default=None)


def search(method: Method, run: Callable[[TrlSettings, float | None], Trial]) -> Tried:
    """Every candidate that was tried, in order. `run` takes the settings and a limit on the training time."""
    tried: Tried = {}

    def wins(settings: TrlSettings) -> bool:
        if settings not in tried and settings.is_possible:
            best = fastest(tried)
            tried[settings] = run(settings, tried[best].seconds if best else None)
            if tried[settings].failure == OUT_OF_MEMORY and not settings.checkpointing:
                return wins(replace(settings, checkpointing=True))
        return fastest(tried) == settings

    wins(method.likely_best)
    for ladder in method.ladders:
        for rung in ladder:
            if not wins(replace(fastest(tried) or method.likely_best, **rung)):
                break
    return tried


def read_tried(path: Path) -> Tried:
    return {TrlSettings(**settings): Trial(**trial) for settings, trial in json.loads(path.read_text())}


def write_tried(path: Path, tried: Tried) -> None:
    path.write_text(json.dumps([[asdict(settings), asdict(trial)] for settings, trial in tried.items()]))
