"""The preflight: the quick probes that a run passes before its weights load."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunefork._checks.cache import ProbeCache
from tunefork._checks.configs import widths_of
from tunefork._checks.supervisor import FOUNDATION, SECONDS_FOR_A_PROBE, NoStartError, Result, Subject, Task, run_probes
from tunefork._core.choices import Choice
from tunefork._core.errors import RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._devices import Capability, Cpu, Device, Precision
from tunefork._kernels.candidates import Widths

# The probes behind each capability that has a fallback.
_BEHIND = {
    Capability.SDPA: ("masked SDPA", "grouped SDPA", "SDPA, many keys", "SDPA, strided values"),
    Capability.CAUSAL_FLAG: ("causal SDPA", "long causal SDPA"),
    Capability.FUSED_ADAMW: ("fused AdamW",),
    Capability.EVENT_TIMING: ("event timing",),
}
_FALLBACKS = {
    Capability.SDPA: "the model's own eager attention",
    Capability.CAUSAL_FLAG: "explicit attention masks",
    Capability.FUSED_ADAMW: "plain AdamW",
    Capability.EVENT_TIMING: "the host's clock",
}
_PRODUCTS = ("large matmul", "long matmul", "layer matmul", "head matmul", "device linear")
_WITHOUT_FALLBACK = (FOUNDATION, "copy", *_PRODUCTS, "softmax", "indexing", "clipping")
_BITSANDBYTES = "bitsandbytes NF4"
# A run does these in fp32 whatever its precision.
_ALWAYS_FP32 = {"softmax", "clipping", "AdamW", "fused AdamW", "event timing"}


@dataclass(frozen=True)
class Preflight:
    # A summary under `probes`, and a choice for each capability that is withdrawn, or is used only once proven.
    choices: Mapping[str, Choice[Any]]

    def applied_to(self, device: Device, precision: Precision) -> Device:
        """The device as the job may use it."""
        found = {each: self.choices[each] for each in Capability if each in self.choices}
        return device.configured(
            precision.dtype, {each: None if own.value else own.reason for each, own in found.items()}
        )


def run_preflight(
    device: Device,
    precision: Precision,
    plain: bool,
    time_limit: float = SECONDS_FOR_A_PROBE,
    *,
    config: Any = None,
    quantize: str = "none",
) -> Preflight:
    """Finds the capabilities that `device` gets wrong. Stops the run if one of them has no fallback.

    `config` is the model's, from transformers. Without it the probes take a small Llama's shapes.
    """
    is_cpu, is_quantised = isinstance(device, Cpu), quantize == "nf4"
    if is_cpu and not is_quantised:
        return Preflight({})

    def task(name: str) -> Task:
        return Task(name, "fp32" if name in _ALWAYS_FP32 else precision.name)

    widths = Widths() if config is None else widths_of(config)
    behind = {**_BEHIND, Capability.SDPA: (*_BEHIND[Capability.SDPA], *_rare_attention(widths))}
    offered = [capability for capability in _BEHIND if not is_cpu and not device.lacks(capability)]
    if plain and Capability.FUSED_ADAMW in offered:
        offered.remove(Capability.FUSED_ADAMW)
    needed = [*_WITHOUT_FALLBACK, *(["portable NF4"] if is_quantised else [])]
    # Plain AdamW is probed with the rest, since it would take a second process once the fused one has failed.
    names = [] if is_cpu else [*needed, "AdamW", *(name for capability in offered for name in behind[capability])]
    if is_quantised and not plain and not device.lacks(Capability.BITSANDBYTES):
        names.append(_BITSANDBYTES)
    cache = ProbeCache(device, precision, widths)
    results = cache.read()
    unknown = [task(name) for name in names if task(name) not in results]
    if unknown:
        say(f"Probing {device} in {precision}; the result is remembered.")
        results |= {result.task: result for result in _probe(device, widths, unknown, time_limit)}
        cache.write(results.values())
    outcomes = {name: results[task(name)] for name in names if task(name) in results}
    failures = {name: result for name, result in outcomes.items() if result.status == "failed"}

    uses_fused = Capability.FUSED_ADAMW in offered and "fused AdamW" not in failures
    for name in needed if uses_fused else (*needed, "AdamW"):
        if name in failures:
            raise RunFailedError(_explain_stop(device, failures[name], cache))
    choices: dict[str, Choice[Any]] = {}
    if outcomes:
        choices["probes"] = _summarise(list(outcomes.values()), was_remembered=not unknown)
    for capability in offered:
        if failure := next((failures[name] for name in behind[capability] if name in failures), None):
            reason = f"the probe of {failure.task} failed ({failure.detail})"
            warn(f"On {device} {reason}. This run uses {_FALLBACKS[capability]}.")
            choices[capability.value] = Choice(False, reason)
    if is_quantised:
        choices[Capability.BITSANDBYTES.value] = _choose_bitsandbytes(device, outcomes.get(_BITSANDBYTES))
    return Preflight(choices)


def _choose_bitsandbytes(device: Device, result: Result | None) -> Choice[bool]:
    """bitsandbytes is native code from outside torch, so its probe must pass even on the CPU."""
    if result is None:
        return Choice(False, device.lacks(Capability.BITSANDBYTES) or "--plain was asked for")
    if result.status == "passed":
        return Choice(True, "its NF4 kernels agree with the portable path")
    reason = f"the probe of {result.task} {'failed' if result.status == 'failed' else 'did not run'} ({result.detail})"
    warn(f"On {device} {reason}. This run uses the portable NF4 path.")
    return Choice(False, reason)


def _rare_attention(widths: Widths) -> Iterator[str]:
    """The probes of shapes that only some models give to SDPA."""
    # transformers repeats key heads by a copy, unless there is only one.
    if widths.key_heads == 1 < widths.heads:
        yield "SDPA, expanded keys"
    if widths.has_narrow_values:
        yield "SDPA, narrow values"


def _probe(device: Device, widths: Widths, tasks: list[Task], time_limit: float) -> Iterator[Result]:
    try:
        yield from run_probes(Subject(str(device.torch), widths, quick=True), tasks, time_limit)
    except NoStartError as error:
        # That shows no fault: a device in exclusive mode serves only the process that already has it.
        yield from (Result(*task, "skipped", str(error), repeatable=False) for task in error.tasks_left)


def _summarise(results: list[Result], was_remembered: bool) -> Choice[str]:
    if missed := [result for result in results if result.status == "skipped"]:
        reason = f"{len(missed)} could not run, first {missed[0].task}: {missed[0].detail}"
        warn(f"Of the device's probes {reason}. The run goes on without them; `tunefork doctor` tests the device.")
    else:
        reason = (
            "remembered for this device, driver, torch and model" if was_remembered else "run before the weights loaded"
        )
    return Choice(f"{sum(result.status == 'passed' for result in results)} of {len(results)} passed", reason)


def _explain_stop(device: Device, failure: Result, cache: ProbeCache) -> str:
    problem = f"{device} fails the probe of {failure.task} ({failure.detail})"
    if failure.advice:
        return f"{problem}. {failure.advice}."
    way_out = "--device cpu" if failure.precision == "fp32" else "--precision fp32"
    again = f"To probe again, delete {cache.path}." if failure.repeatable else "If the device was busy, run again."
    return (
        f"{problem}, and training cannot do without that. Try {way_out}, or another driver or torch. "
        f"`tunefork doctor --model MODEL` gives the full report. {again}"
    )
