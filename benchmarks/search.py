"""The search for TRL's fastest settings.

Each way to cut a step into micro-batches is tried without checkpointing, and again with it if it ran out of memory.
Then the fastest is tried with checkpointing. A candidate is stopped once it has used more time than the best so far,
and one that fails, or whose losses are not tunefork's, is never chosen.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from benchmarks.process import OUT_OF_MEMORY
from benchmarks.trial import Trial

BATCH_SIZE = 8
MICRO_BATCHES = (1, 2, 4, 8)
_SWITCHES = {"checkpointing": "checkpointing", "grouped": "grouped", "padding-free": "padding_free"}


@dataclass(frozen=True)
class TrlSettings:
    micro_batch: int
    checkpointing: bool = False
    grouped: bool = False
    """Sort each step's records by length. TRL's own sampler would also move records between steps."""
    padding_free: bool = False

    def __str__(self) -> str:
        switches = [word for word, name in _SWITCHES.items() if getattr(self, name)]
        return ",".join([f"micro-batch={self.micro_batch}", *switches])

    @classmethod
    def parse(cls, text: str) -> Self:
        size, *switches = text.split(",")
        sizes = {f"micro-batch={count}": count for count in MICRO_BATCHES}
        if size not in sizes or not set(switches) <= set(_SWITCHES):
            raise ValueError(f"expected micro-batch=1, 2, 4 or 8, then any of {', '.join(_SWITCHES)}, with commas")
        return cls(sizes[size], **{_SWITCHES[word]: True for word in switches})


def layouts() -> Iterator[TrlSettings]:
    """Small micro-batches first: they fit in memory, and so set a time limit for the rest."""
    for size in MICRO_BATCHES:
        # Grouping only ever removes padding, so wherever it changes the micro-batches it is on.
        yield TrlSettings(size, grouped=1 < size < BATCH_SIZE)
        if size > 1:
            yield TrlSettings(size, padding_free=True)


def fastest(tried: Mapping[TrlSettings, Trial]) -> TrlSettings | None:
    sound = [settings for settings, trial in tried.items() if not trial.problem]
    return min(sound, key=lambda settings: tried[settings].seconds, default=None)


def search(run: Callable[[TrlSettings, float | None], Trial]) -> dict[TrlSettings, Trial]:
    """Every candidate that was tried, in order. `run` takes the settings and a limit on the training time."""
    tried: dict[TrlSettings, Trial] = {}

    def attempt(settings: TrlSettings) -> Trial:
        if settings not in tried:
            best = fastest(tried)
            tried[settings] = run(settings, tried[best].seconds if best else None)
        return tried[settings]

    for layout in layouts():
        if attempt(layout).failure == OUT_OF_MEMORY:
            attempt(replace(layout, checkpointing=True))
    if best := fastest(tried):
        attempt(replace(best, checkpointing=True))
    return tried
