"""Showing progress: a bar on a terminal, and a line now and then in a log."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from html import escape
from time import monotonic
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tunefork._core.phases import end_open_phases, shown_by
from tunefork._core.terminal import say, stderr

_SECONDS_BETWEEN_LINES = 10


class _Display:
    def __init__(self, total: int) -> None:
        self._total = total
        self._cell: Any = None
        self._next_line_at = 0.0
        columns = (
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeElapsedColumn(),  # A sign of life during a long step.
            TextColumn("{task.description}  {task.fields[phase]}", markup=False),
        )
        self._bar = Progress(
            *columns, console=stderr, disable=not stderr.is_terminal or stderr.is_jupyter, redirect_stdout=False
        )
        self._task = self._bar.add_task("", total=total, phase="")
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            end_open_phases()
            self._stack.enter_context(shown_by(lambda line: self._bar.update(self._task, phase=line)))
            self._stack.enter_context(self._bar)
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.update(self._task, phase="")
        self._stack.close()

    def _update(self, unit: str, done: int, description: str) -> None:
        end_open_phases()
        self._bar.update(self._task, completed=done, description=description)
        if stderr.is_jupyter:
            self._show_in_notebook(done, f"{unit} {done}/{self._total}  {description}")
        elif self._bar.disable and (done == self._total or monotonic() >= self._next_line_at):
            say(f"{unit} {done}/{self._total}  {description}")
            self._next_line_at = monotonic() + _SECONDS_BETWEEN_LINES

    def _show_in_notebook(self, done: int, text: str) -> None:
        """rich would need ipywidgets for this."""
        from IPython.display import display

        html = f'<progress value="{done}" max="{self._total}"></progress> {escape(text)}'
        if self._cell is None:
            self._cell = display({"text/plain": text, "text/html": html}, raw=True, display_id=True)
        else:
            self._cell.update({"text/plain": text, "text/html": html}, raw=True)


class RecordProgress(_Display):
    def __init__(self, done: int, records: int) -> None:
        super().__init__(records)
        self._done, self._done_before, self._began = done, done, monotonic()

    def advance(self, records: int) -> None:
        self._done += records
        rate = (self._done - self._done_before) / (monotonic() - self._began)
        left = timedelta(seconds=round((self._total - self._done) / rate))
        self._update("record", self._done, f"{rate:,.1f} records/s  {left} left")


class ProgressDisplay(_Display):
    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=20)

    def show(self, metrics: Mapping[str, Any]) -> None:
        step = metrics["step"]
        if metrics["split"] == "eval":
            say(f"held-out {', '.join(headlines(metrics))} " + (f"after step {step}" if step else "before training"))
            return
        self._recent.append(metrics)
        self._update("step", step, self._describe(metrics))

    def _describe(self, metrics: Mapping[str, Any]) -> str:
        seconds = sum(each["seconds"] for each in self._recent)
        parts = [
            *headlines(metrics),
            f"{sum(each['tokens'] for each in self._recent) / seconds:,.0f} tokens/s",
        ]
        if "peak_memory_bytes" in metrics:
            parts.append(f"{metrics['peak_memory_bytes'] / 1e9:.1f} GB")
        left = seconds / len(self._recent) * (self._total - metrics["step"])
        return "  ".join([*parts, f"{timedelta(seconds=round(left))} left"])


def headlines(metrics: Mapping[str, Any]) -> list[str]:
    names = [name for name in metrics if name in ("loss", "accuracy", "reward") or name.startswith("metric/")]
    unscored = [name for name in names if metrics[name] is None or ("/" in name and math.isnan(metrics[name]))]
    return [f"{name.removeprefix('metric/')} {metrics[name]:.4f}" for name in names if name not in unscored]
