"""Passing each line of metrics to the run's folder, the terminal, the report, the trackers and the user's callbacks."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from textwrap import shorten
from time import monotonic
from typing import Any
from uuid import uuid4

import torch

from tunefork._config import TrainSettings
from tunefork._config.functions import describe_failure, open_function
from tunefork._core.errors import PreparationError, RefusedError, RunStoppedError
from tunefork._core.sequences import without_images
from tunefork._core.terminal import warn
from tunefork._data import Dataset
from tunefork._distributed.launch import leave_note
from tunefork._distributed.ranks import Ranks
from tunefork._runs.folder import TRACE, TRACKERS, Run
from tunefork._runs.report import write_report
from tunefork._runs.writer import RunWriter, as_json_line
from tunefork._training.metrics import Metrics
from tunefork._training.progress import ProgressDisplay
from tunefork._training.trackers import Trackers

_SECONDS_BETWEEN_REPORTS = 20
_SAMPLES, _SAMPLE_CHARACTERS = 3, 2000
_SAMPLE_TOKENS = 400
_PROFILED_STEPS = 3


@contextmanager
def logging_run(
    writer: RunWriter,
    settings: TrainSettings,
    data: Dataset,
    tokenizer: Any,
    info: dict[str, Any],
    steps_done: int,
    steps: int,
) -> Iterator[Callable[[Metrics], None]]:
    """Begins the run in its folder, and gives the function that takes each line of metrics."""
    if not writer.writes:
        yield lambda _: None
        return
    run, report = writer.run, _Report(writer.run)
    info = {"id": uuid4().hex, **info, "steps": steps}
    with ExitStack() as stack:
        stack.callback(report.refresh)  # Last, so that it shows how the run ended.
        stack.enter_context(writer.running(settings, info, steps_done))
        leave_note(has_begun=True)  # Until now the folder may have held the run that --overwrite replaces.
        if not steps_done and not settings.new_tokens:
            writer.log_samples(_samples(data, tokenizer))
        report.refresh()
        trackers = Trackers(settings.track, run.path / TRACKERS, info["id"], run.config, steps_done)
        stack.push(lambda _, error, __: trackers.close(has_failed=not isinstance(error, RunStoppedError | None)))
        progress = stack.enter_context(ProgressDisplay(steps))
        end_step = stack.enter_context(_profiling(run.path / TRACE if settings.profile else None, steps - steps_done))

        def log(metrics: Metrics) -> None:
            place = {name: metrics[name] for name in ("step", "split")}
            writer.log_samples(place | sample for sample in metrics.pop("samples"))
            if by_record := metrics.pop("by_record", None):
                writer.log_held_out(metrics["step"], by_record)
            writer.log(metrics)
            progress.show(metrics)
            trackers.log(metrics)
            report.refresh_if_due()
            if metrics["split"] == "train":
                end_step()

        yield log


class _Report:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._due = 0.0

    def refresh_if_due(self) -> None:
        if monotonic() >= self._due:
            self.refresh()

    def refresh(self) -> None:
        began = monotonic()
        try:
            write_report([self._run.path])
        except RefusedError as error:
            warn(f"The report was not refreshed: {error}")
        # However long the run grows, drawing it takes at most a hundredth of the time.
        self._due = monotonic() + max(_SECONDS_BETWEEN_REPORTS, 100 * (monotonic() - began))


def _samples(data: Dataset, tokenizer: Any) -> Iterator[dict[str, Any]]:
    """The first records as the model sees them, each split where training begins."""
    decode = tokenizer.decode
    for index in range(min(_SAMPLES, len(data))):
        if question := data[index].question:  # A model with a head learns a label or a document, and no tokens.
            texts = {"prompt": str(question.prompt), "completion": question.answer or ""}
            yield {"step": 0} | {
                name: shorten(text, _SAMPLE_CHARACTERS, placeholder="…") for name, text in texts.items()
            }
            continue
        sequence = data[index].sequences[0]
        first = int(sequence.trained.argmax())
        prompt, completion = sequence.ids[:first][-_SAMPLE_TOKENS:], sequence.ids[first:][:_SAMPLE_TOKENS]
        yield {
            "step": 0,
            "prompt": "…" * (len(prompt) < first) + decode(without_images(prompt).tolist()),
            "completion": decode(without_images(completion).tolist()) + "…" * (first + len(completion) < len(sequence)),
        }


@contextmanager
def _profiling(path: Path | None, steps_left: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. With no `path`, nothing is recorded."""
    if path is None:
        yield lambda: None
        return
    # The first step pays for allocations and kernel choices that later ones do not.
    schedule = torch.profiler.schedule(wait=0, warmup=int(steps_left > 1), active=_PROFILED_STEPS, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(str(path))
    ) as trace:
        yield trace.step


class Callbacks:
    """They run on rank 0. What they ask for waits for the end of the batch, where a run can save."""

    def __init__(self, names: Sequence[str], ranks: Ranks) -> None:
        self._functions = [(name, open_function(name, "callbacks")) for name in names]
        self._ranks = ranks
        self._failure: str | None = None
        self._asks_to_end = False

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        for name, function in self._functions if self._ranks.is_first and not self._failure else ():
            try:
                answer = function(json.loads(as_json_line(metrics)))
            except (Exception, SystemExit) as error:  # noqa: BLE001 (a user's code may raise anything)
                self._failure = describe_failure("callback", name, error)
                return
            self._asks_to_end |= isinstance(answer, str) and answer == "stop"

    def end_the_run(self) -> bool:
        """Whether one has asked to. Every rank calls this, and raises if one has failed."""
        if not self._functions:
            return False
        failure, asks_to_end = self._ranks.broadcast_object((self._failure, self._asks_to_end))
        if failure:
            raise PreparationError(failure)
        return asks_to_end
