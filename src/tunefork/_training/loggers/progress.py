"""Showing a run's progress: a bar on a terminal, and a line now and then in a log."""

from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tunefork._core.terminal import say, stderr

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=20)
        self._next_line_at = 0.0
        columns = BarColumn(bar_width=16), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=stderr, disable=not stderr.is_terminal, redirect_stdout=False)
        self._task = self._bar.add_task("starting", total=steps)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        if metrics["split"] == "eval":
            say(f"held-out {', '.join(_headlines(metrics))} " + (f"after step {step}" if step else "before training"))
            return
        self._recent.append(metrics)
        self._bar.update(self._task, completed=step, description=self._describe(metrics))
        if self._bar.disable and (step == self._steps or monotonic() >= self._next_line_at):
            say(f"step {step}/{self._steps}  {self._describe(metrics)}")
            self._next_line_at = monotonic() + _SECONDS_BETWEEN_LINES

    def _describe(self, metrics: Mapping[str, Any]) -> str:
        seconds = sum(each["seconds"] for each in self._recent)
        parts = [
            *_headlines(metrics),
            f"{sum(each['tokens'] for each in self._recent) / seconds:,.0f} tokens/s",
        ]
        if "peak_memory_bytes" in metrics:
            parts.append(f"{metrics['peak_memory_bytes'] / 1e9:.1f} GB")
        left = seconds / len(self._recent) * (self._steps - metrics["step"])
        return "  ".join([*parts, f"{timedelta(seconds=round(left))} left"])


def _headlines(metrics: Mapping[str, Any]) -> list[str]:
    return [f"{name} {metrics[name]:.4f}" for name in ("loss", "accuracy", "reward") if name in metrics]
