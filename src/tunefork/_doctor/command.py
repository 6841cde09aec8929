"""`tunefork doctor`: every probe, in every precision."""

import platform
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from time import perf_counter
from typing import Any

from tunefork._devices import choose_device
from tunefork._doctor.catalogue import QUERIES, all_tasks
from tunefork._doctor.protocol import Result, Subject, Task
from tunefork._doctor.report import print_report
from tunefork._doctor.supervisor import NoStartError, run_probes
from tunefork._errors import RefusedError
from tunefork._terminal import say

__all__ = ["print_report", "run_doctor"]

_LIBRARIES = ("tunefork", "torch", "transformers", "peft")
_REPORTED = ("name", "precision", "status", "gap", "limit", "seconds", "detail", "module")


def run_doctor(
    device: str = "auto", model: str | None = None, trust_remote_code: bool = False, time_limit: float | None = None
) -> dict[str, Any]:
    """The report, ready for JSON. `time_limit` is in seconds for each probe: by default 60, or 600 with a model."""
    if time_limit is None:
        time_limit = 60 if model is None else 600
    if not 0 < time_limit <= 86_400:
        raise RefusedError(f"--time-limit cannot be {time_limit}: give the seconds for one probe, at most a day's.")
    began = perf_counter()
    chosen = choose_device(device).value
    subject = _subject(str(chosen.torch), model, trust_remote_code)
    say(f"Testing {chosen} against the CPU in fp32.")
    results = list(_with_progress(_results(subject, all_tasks(), time_limit)))
    answers = {QUERIES[result.name].value: result for result in results if result.name in QUERIES}
    probes = [result for result in results if result.name not in QUERIES or result.status == "failed"]
    return {
        "ok": all(result.status != "failed" for result in results),
        "device": {"type": chosen.type, "index": chosen.torch.index, "vendor": chosen.vendor, "name": chosen.name},
        "driver": chosen.driver,
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **{library: version(library) for library in _LIBRARIES}},
        "model": model,
        "widths": asdict(subject.widths),
        "capabilities": {name: _describe_capability(name, answer) for name, answer in answers.items()},
        "probes": [{field: getattr(result, field) for field in _REPORTED} for result in probes],
        "seconds": perf_counter() - began,
    }


def _describe_capability(name: str, answer: Result) -> dict[str, Any]:
    return {"available": answer.status == "passed", "reason": answer.detail.removeprefix(f"no {name}: ") or None}


def _subject(device: str, model: str | None, trust_remote_code: bool) -> Subject:
    if model is None:
        return Subject(device)
    # It imports transformers, which this process otherwise does without.
    from tunefork._doctor.configs import find_base, read_config, widths_of

    base = find_base(model)
    return Subject(device, widths_of(read_config(base, trust_remote_code)), base, trust_remote_code)


def _results(subject: Subject, tasks: list[Task], time_limit: float) -> Iterator[Result]:
    try:
        yield from run_probes(subject, tasks, time_limit)
    except NoStartError as error:
        first, *others = error.tasks_left
        yield Result(*first, "failed", str(error))
        yield from (Result(*task, "skipped", "no process could be started for it") for task in others)


def _with_progress(results: Iterator[Result]) -> Iterator[Result]:
    for result in results:
        if result.status == "failed" or (result.status == "passed" and result.name not in QUERIES):
            say(
                f"{result.task}: {result.status}, {result.seconds:.1f} s", "red" if result.status == "failed" else "dim"
            )
        yield result
