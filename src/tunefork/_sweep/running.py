"""Running a sweep's points: one after the other in this process, or each in a process on a free device."""

import gc
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml

from tunefork._config import HardwareSettings, TrainSettings, flag
from tunefork._config.rewards import IN_THIS_PROCESS
from tunefork._config.settings import named_functions
from tunefork._core.errors import RefusedError, RunStoppedError, TuneforkError, first_line
from tunefork._core.phases import phase
from tunefork._core.stopping import handling_stop_signals
from tunefork._core.terminal import say, warn
from tunefork._devices import choose_device, find_accelerators
from tunefork._distributed.launch import reserve_devices
from tunefork._job.launching import launch_training
from tunefork._job.resuming import resume_run
from tunefork._runs.folder import Run, holds_run, resume_command

# Called for each point that ends, with the reason if it failed.
OnEnd = Callable[[TrainSettings, str | None], None]

_POLL_SECONDS = 0.1
_HARDWARE = ("device", "precision", "micro_tokens")


def run_points(method: str, points: Sequence[TrainSettings], on_end: OnEnd) -> None:
    if not points:
        return
    with ExitStack() as held:
        if masks := _reserve_free_devices(points, held):
            _run_side_by_side(method, points, masks, on_end)
            return
    for number, point in enumerate(points, 1):
        assert point.out is not None
        say(f"Point {number} of {len(points)}: {point.out.name}", style="bold")
        failure = None
        try:
            resume_run(point.out, _hardware_of(point)) if holds_run(point.out) else launch_training(method, point)
        except RunStoppedError as stop:
            raise _stopped(point, stop.exit_status - 128) from None
        except (TuneforkError, RuntimeError) as error:
            failure = first_line(error)
            warn(f"{point.out.name} failed: {failure}")
        gc.collect()  # A policy's modules refer to each other, so its weights would outlast it.
        on_end(point, failure)


def _hardware_of(point: TrainSettings) -> dict[str, Any]:
    given = point.model_fields_set & HardwareSettings.model_fields.keys()
    return {name: getattr(point, name) for name in _HARDWARE if name in given and getattr(point, name) is not None}


def _reserve_free_devices(points: Sequence[TrainSettings], held: ExitStack) -> list[dict[str, str]]:
    """The mask of each. Empty where there is one device, or a point has several ranks or needs this process."""
    first = points[0]
    functions = [name for point in points for _, name in named_functions(point)]
    if first.nproc and not first.devices:
        return []
    if ":" in first.device or choose_device(first.device).value.is_host or len(find_accelerators()) < 2:
        return []
    if any(name.startswith(IN_THIS_PROCESS) for name in functions):
        return []
    masks: list[dict[str, str]] = []
    refusal = None
    for index in first.devices or range(len(find_accelerators())):
        try:
            if len(masks) < len(points):
                masks.append(held.enter_context(reserve_devices(devices=[index], device=first.device)).environment)
        except RefusedError as error:
            refusal = error
            warn(f"The sweep goes without device {index}. {error}")
    if not masks:
        raise RefusedError(f"No device is free. {refusal}")
    return masks


def _run_side_by_side(
    method: str, points: Sequence[TrainSettings], masks: Sequence[Mapping[str, str]], on_end: OnEnd
) -> None:
    waiting, free = deque(points), deque(masks)
    running: dict[subprocess.Popen[bytes], tuple[TrainSettings, Mapping[str, str]]] = {}
    signals: list[int] = []

    def forward(number: int) -> None:
        signals.append(number)
        for process in running:
            process.send_signal(number)

    progress = phase("training the points", len(points), lambda: len(points) - len(waiting) - len(running))
    with progress, handling_stop_signals(forward):
        try:
            while running or (waiting and not signals):
                if waiting and free and not signals:
                    point, mask = waiting.popleft(), free.popleft()
                    running[process := _start(method, point, mask)] = point, mask
                    if signals:  # It came while the process started.
                        process.send_signal(signals[0])
                    continue
                for process in [each for each in running if each.poll() is not None]:
                    point, mask = running.pop(process)
                    free.append(mask)
                    on_end(point, _failure(point, process.returncode) if process.returncode and not signals else None)
                time.sleep(_POLL_SECONDS)
        finally:
            for process in running:
                process.terminate()
    if signals:
        raise _stopped(points[0], signals[0])


def _start(method: str, point: TrainSettings, mask: Mapping[str, str]) -> subprocess.Popen[bytes]:
    assert point.out is not None
    words = ["resume", str(point.out), *(f"{flag(name)}={value}" for name, value in _hardware_of(point).items())]
    if not holds_run(point.out):
        config = point.out.with_name(f".{point.out.name}.yaml")
        config.write_text(
            yaml.safe_dump(point.model_dump(mode="json", exclude_unset=True, exclude={"devices", "nproc"}))
        )
        words = [method, "--config", str(config)]
    say(f"{point.out.name} starts with {' '.join(map('='.join, mask.items()))}. Its log is {_log_of(point)}.")
    environment = {**os.environ, **mask, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-m", "tunefork", *words]
    with _log_of(point).open("wb") as log:
        # In a session of its own, so that the terminal's Ctrl-C reaches it once, through here.
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def _log_of(point: TrainSettings) -> Path:
    return Path(f"{point.out}.log")


def _failure(point: TrainSettings, status: int) -> str:
    if status > 0:
        with suppress(IndexError):
            return _log_of(point).read_text(errors="replace").strip().splitlines()[-1].removeprefix("error: ")
    return f"Its process ended with status {status}."


def _stopped(point: TrainSettings, signal_number: int) -> RunStoppedError:
    assert point.out is not None
    return RunStoppedError(f"The sweep has stopped. Go on with: {resume_command(Run(point.out.parent))}", signal_number)
