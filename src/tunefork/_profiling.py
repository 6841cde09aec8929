"""A torch profiler trace of a few steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_STEPS = 3


@contextmanager
def profiling(path: Path | None, steps_left: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. With no `path`, nothing is recorded."""
    if path is None:
        yield lambda: None
        return
    # The first step pays for allocations and kernel choices that later ones do not.
    schedule = torch.profiler.schedule(wait=0, warmup=int(steps_left > 1), active=_STEPS, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(str(path))
    ) as trace:
        yield trace.step
