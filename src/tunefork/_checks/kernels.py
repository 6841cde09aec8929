"""Trying each operator's kernels in a child process, and ranking those that are right by their speed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tunefork._checks.cache import ProbeCache
from tunefork._checks.supervisor import SECONDS_FOR_A_PROBE, NoStartError, Result, Subject, Task, run_probes
from tunefork._config.settings import PrecisionName
from tunefork._core.phases import phase
from tunefork._core.terminal import say
from tunefork._devices import Capability, Device, Precision, choose_precision
from tunefork._kernels.candidates import CANDIDATES, Candidate, Operator, Widths
from tunefork._kernels.trials import SHORT_TREE, Tree

SECONDS_TO_COMPILE = 300
# A later candidate must take less than this share of an earlier one's time, so that noise does not choose.
_CLEAR_LEAD = 0.9
# The probes whose answers decide `--precision auto`.
_PRECISION_QUERIES = {
    Task(f"{capability} query", precision): capability
    for precision in ("bf16", "fp16")
    for capability in (Capability(precision), Capability(f"native_{precision}"))
}


@dataclass(frozen=True)
class Outcome:
    """Of one candidate: its time, or why it cannot be used."""

    name: str
    seconds: float | None = None
    reason: str | None = None
    gap: float | None = None
    # Its trial could not run, which says nothing against the kernel.
    was_skipped: bool = False

    def __str__(self) -> str:
        return (
            f"{self.name} {float(f'{self.seconds * 1e3:.3g}'):g} ms"
            if self.seconds
            else f"{self.name} is out: {self.reason}"
        )


def operators_of(widths: Widths, is_quantised: bool = False) -> list[Operator]:
    is_used = {Operator.EXPERTS: bool(widths.experts), Operator.NF4: is_quantised}
    return [operator for operator in Operator if is_used.get(operator, True)]


def fastest(outcomes: Sequence[Outcome]) -> str | None:
    best, limit = None, float("inf")
    for outcome in outcomes:
        if outcome.seconds and outcome.seconds < limit:
            best, limit = outcome.name, outcome.seconds * _CLEAR_LEAD
    return best


def precision_for_trials(request: PrecisionName | Literal["auto"], device: Device) -> Precision | None:
    """The precision that a run will take. On an accelerator a child finds it out, and None means that it could not."""
    if request != "auto":
        return Precision(request)
    if device.is_host:
        with device.in_use():
            return choose_precision(request, device).value
    cache = ProbeCache(device, Precision("fp32"), Widths())
    results = cache.read()
    if unknown := [task for task in _PRECISION_QUERIES if task not in results]:
        say(f"Asking {device} for its precisions; the result is remembered.")
        for result in _run(Subject(str(device.torch)), unknown, SECONDS_FOR_A_PROBE):
            results[result.task] = replace(result, status="failed") if result.why_missing else result
        cache.write(results.values())
    if any(results[task].status == "skipped" for task in _PRECISION_QUERIES):
        return None
    verdicts = {capability: results[task].detail or None for task, capability in _PRECISION_QUERIES.items()}
    return choose_precision(request, device.configured(device.attention_dtype, verdicts)).value


def try_kernels(
    device: Device,
    precision: Precision,
    widths: Widths,
    candidates: Mapping[Operator, Sequence[Candidate]],
    afresh: bool = False,
    time_limit: float | None = None,
    tree: Tree = SHORT_TREE,
) -> dict[Operator, list[Outcome]]:
    """An operator's `candidates` are timed together, and the results are remembered. Attention is timed on `tree`s."""
    tree = tree.for_timing(device)

    def task(operator: Operator, candidate: Candidate) -> Task:
        shape = f" on {tree}" if operator is Operator.ATTENTION else ""
        return Task(f"{operator} kernel {candidate.name}{shape}", precision.name)

    cache = ProbeCache(device, precision, widths)
    results = cache.read()
    unknown = {
        task(operator, each): (operator, each)
        for operator, own in candidates.items()
        if afresh or any(task(operator, each) not in results for each in own)
        for each in own
    }
    found: dict[Task, Result] = {}
    if unknown:
        compiles = any(each.compiles for _, each in unknown.values())
        say(f"Trying {len(unknown)} kernels{', which takes minutes' * compiles}; the result is remembered.")
        targets = {task.name: (operator.value, each.target, tree) for task, (operator, each) in unknown.items()}
        limit = time_limit or (SECONDS_TO_COMPILE if compiles else SECONDS_FOR_A_PROBE)
        subject = Subject(str(device.torch), widths, kernels=targets)
        with phase("trying kernels", len(unknown), lambda: len(found)):
            for result in _run(subject, [*unknown], limit):
                found[result.task] = result
        results |= found
        cache.write(results.values())
    return {
        operator: [_outcome(each.name, results[task(operator, each)]) for each in own]
        for operator, own in candidates.items()
    }


def split_candidates(
    operator: Operator, device: Device, precision: Precision, why_not_compile: str | None
) -> tuple[list[Candidate], list[Outcome]]:
    """Those that can be tried here, and why the others cannot."""
    reasons = {
        each: each.why_not(device, precision.name) or (why_not_compile if each.compiles else None)
        for each in CANDIDATES[operator]
    }
    others = [Outcome(each.name, reason=reason) for each, reason in reasons.items() if reason]
    return [each for each, reason in reasons.items() if not reason], others


def _run(subject: Subject, tasks: list[Task], time_limit: float) -> Iterator[Result]:
    try:
        # Even a crash or a hang is remembered: each run would otherwise wait for it again. `doctor` tries anew.
        yield from (replace(result, repeatable=True) for result in run_probes(subject, tasks, time_limit))
    except NoStartError as error:
        yield from (Result(*task, "skipped", str(error)) for task in error.tasks_left)


def _outcome(name: str, result: Result) -> Outcome:
    return Outcome(name, result.kernel_seconds, result.detail or None, result.gap, result.status == "skipped")
