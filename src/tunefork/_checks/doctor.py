"""`tunefork doctor`: every probe, in every precision."""

import platform
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from time import perf_counter
from typing import Any

from tunefork._checks.kernels import fastest, operators_of, split_candidates, try_kernels
from tunefork._checks.probes.catalogue import QUERIES, STEP_PROBES, all_tasks
from tunefork._checks.supervisor import SECONDS_FOR_A_PROBE, NoStartError, Result, Subject, Task, run_probes
from tunefork._config import LaunchSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say
from tunefork._devices import (
    Capability,
    Cpu,
    Device,
    choose_device,
    choose_precision,
    find_accelerators,
    unusable_accelerators,
)
from tunefork._distributed.launch import launch

_LIBRARIES = ("tunefork", "torch", "transformers", "peft")
# Each probe has its own limit. This one ends ranks that never meet.
_SECONDS_FOR_COLLECTIVES = 900


def run_doctor(
    device: str = "auto",
    model: str | None = None,
    trust_remote_code: bool = False,
    time_limit: float | None = None,
    collectives: Callable[[], list[dict[str, Any]]] | None = None,
    compiles: bool = False,
) -> dict[str, Any]:
    """The report, ready for JSON. `time_limit` is in seconds for each probe: by default 60, or 600 with a model.

    `collectives` gives the results of the probes between ranks, as `launch_collectives` does.
    """
    given_limit = time_limit
    if time_limit is None:
        time_limit = SECONDS_FOR_A_PROBE if model is None else 600
    if not 0 < time_limit <= 86_400:
        raise RefusedError(f"--time-limit cannot be {time_limit}: give the seconds for one probe, at most a day's.")
    began = perf_counter()
    chosen = choose_device(device).value
    subject = _subject(str(chosen.torch), model, trust_remote_code)
    # First, so that too many ranks are refused at once, and hosts meet without waiting for each other's probes.
    between_ranks = _probe_collectives(collectives) if collectives else []
    say(f"Testing {chosen} against the CPU in fp32.")
    results = list(_with_progress(_results(subject, all_tasks(), time_limit)))
    probes = [result.for_report() for result in results if result.name not in QUERIES or result.status == "failed"]
    probes += between_ranks
    if any(probe["status"] == "failed" for probe in probes):
        verdict = "failed"
    else:
        verdict = "inconclusive" if any(_leaves_doubt(result, subject) for result in results) else "passed"
    kernels = _try_kernels(chosen, subject, results, compiles, given_limit) if verdict == "passed" else None
    return {
        "ok": verdict == "passed",
        "verdict": verdict,
        "device": {
            "type": chosen.type,
            "index": chosen.torch.index,
            "vendor": chosen.vendor,
            "name": chosen.name,
            "memory_bytes": chosen.total_memory(),
        },
        "driver": chosen.driver,
        "unusable": unusable_accelerators(),
        "platform": platform.platform(),
        "versions": {"python": platform.python_version(), **{library: version(library) for library in _LIBRARIES}},
        "model": model,
        "widths": asdict(subject.widths),
        "capabilities": {name: {"available": not reason, "reason": reason} for name, reason in _answers(results)},
        "probes": probes,
        "kernels": kernels,
        "seconds": perf_counter() - began,
    }


def launch_collectives(settings: LaunchSettings, device: str, time_limit: float | None) -> list[dict[str, Any]]:
    from tunefork._checks.probes.collectives import check_collectives

    request = {"device": device, "time_limit": time_limit}
    return launch(check_collectives, request, settings, device, _SECONDS_FOR_COLLECTIVES)


def missing_capabilities(device: Device) -> dict[str, str]:
    """What the device lacks, and why. A child process asks, since a faulty kernel can end the one that runs it."""
    tasks = [task for task in all_tasks() if task.name in QUERIES]
    results = _results(Subject(str(device.torch)), tasks, SECONDS_FOR_A_PROBE)
    return {name: reason for name, reason in _answers(results) if reason}


def _try_kernels(
    device: Device, subject: Subject, results: list[Result], compiles: bool, time_limit: float | None
) -> dict[str, Any]:
    """In the precision that a run would take. A kernel that fails only loses, so none of this changes the verdict."""
    for name, reason in _answers(results):
        device.withdraw(Capability(name), reason)  # So that this process runs no kernel to find out.
    precision = choose_precision("auto", device).value
    why_not_compile = None if compiles else "only --compile tries it"
    split = {each: split_candidates(each, device, precision, why_not_compile) for each in operators_of(subject.widths)}
    possible = {operator: candidates for operator, (candidates, _) in split.items()}
    tried = try_kernels(device, precision, subject.widths, possible, afresh=True, time_limit=time_limit)
    return {
        "precision": precision.name,
        "operators": {
            operator.value: {"fastest": fastest(own), "candidates": [*map(asdict, own + split[operator][1])]}
            for operator, own in tried.items()
        },
    }


def _probe_collectives(collectives: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    say("Testing the collectives against known values.")
    began = perf_counter()
    try:
        return collectives()
    except RunFailedError as error:
        return [Result("collectives", "fp32", "failed", str(error), seconds=perf_counter() - began).for_report()]


def _answers(results: Iterable[Result]) -> Iterator[tuple[str, str | None]]:
    """Each capability that was asked about, and why the device lacks it."""
    for result in results:
        if capability := QUERIES.get(result.name):
            reason = result.why_missing or result.detail
            yield capability.value, f"the test for it failed: {reason}" if result.status == "failed" else reason or None


def _leaves_doubt(result: Result, subject: Subject) -> bool:
    """Whether it lacked memory. A real model's step may well do so on a sound and idle device."""
    return not result.repeatable and not (subject.model and result.name in STEP_PROBES)


def _subject(device: str, model: str | None, trust_remote_code: bool) -> Subject:
    if model is None:
        return Subject(device)
    # It imports transformers, which this process otherwise does without.
    from tunefork._checks.configs import find_base, read_config, widths_of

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


def describe_devices() -> dict[str, Any]:
    accelerators, cpu = find_accelerators(), Cpu()
    # All are asked before this process opens any: a device in exclusive mode serves only one.
    with ThreadPoolExecutor() as pool:
        missing = list(pool.map(missing_capabilities, accelerators))
    missing.append({capability.value: reason for capability in Capability if (reason := cpu.lacks(capability))})
    return {
        "devices": list(map(_describe_device, [*accelerators, cpu], missing)),
        "unusable": unusable_accelerators(),
    }


def _describe_device(device: Device, missing: dict[str, str]) -> dict[str, Any]:
    readings = {
        "driver": device.driver,
        "memory_bytes": device.total_memory(),
        "free_memory_bytes": device.free_memory(),
    }
    return {
        "device": str(device.torch),
        "vendor": device.vendor,
        "name": device.name,
        **{name: value for name, value in readings.items() if value is not None},
        "capabilities": [capability.value for capability in Capability if capability not in missing],
        "missing": missing,
    }
