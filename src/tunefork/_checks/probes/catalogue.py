"""Every probe by name. What others build on comes first, so that the first failure is the likeliest cause."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, get_args

from tunefork._checks.probes import attention, operators, runtime
from tunefork._checks.probes import operators as dequantising
from tunefork._checks.probes import operators as kernels
from tunefork._checks.probes import operators as updates
from tunefork._checks.probes.trial import DisagreementError, MissingCapabilityError, SkipError, Trial, blame_tf32
from tunefork._checks.supervisor import FOUNDATION, Result, Status, Subject, Task
from tunefork._config.settings import PrecisionName
from tunefork._core.errors import first_line
from tunefork._devices import Capability, Device, Precision

PRECISIONS: tuple[PrecisionName, ...] = get_args(PrecisionName)
_FP32: tuple[PrecisionName, ...] = ("fp32",)


@dataclass(frozen=True)
class Probe:
    run: Callable[[Trial], None]
    precisions: tuple[PrecisionName, ...] = PRECISIONS
    needs: Capability | None = None


def _query(capability: Capability) -> Probe:
    about = tuple(precision for precision in PRECISIONS if capability.endswith(precision))
    return Probe(partial(Trial.need, capability=capability), about or _FP32)


def _training_step(trial: Trial, lora: bool, fast: bool) -> None:
    # Only these probes need transformers, which takes seconds to import.
    from tunefork._checks.probes.steps import check_step

    check_step(trial, lora, fast)


STEP_PROBES = {
    "LoRA step, plain": Probe(partial(_training_step, lora=True, fast=False)),
    "LoRA step, fast paths": Probe(partial(_training_step, lora=True, fast=True)),
    "full step, plain": Probe(partial(_training_step, lora=False, fast=False)),
    "full step, fast paths": Probe(partial(_training_step, lora=False, fast=True)),
}
# Asking a device what it can do runs kernels too, so each question is put in the child, like any probe.
QUERIES = {f"{capability} query": capability for capability in Capability}
PROBES = {
    FOUNDATION: Probe(operators.matmul),
    **{name: _query(capability) for name, capability in QUERIES.items()},
    "copy": Probe(runtime.copies),
    "non-blocking copy": Probe(runtime.non_blocking_copies),
    "overflow": Probe(runtime.overflow),
    "float64": Probe(runtime.float64, _FP32),
    "autocast": Probe(runtime.autocast, ("bf16", "fp16")),
    "large matmul": Probe(operators.large_matmul),
    "long matmul": Probe(operators.long_matmul),
    "layer matmul": Probe(operators.layer_matmul),
    "head matmul": Probe(operators.head_matmul),
    "device linear": Probe(operators.device_linear),
    "one-output linear": Probe(operators.one_output_linear),
    "baddbmm": Probe(operators.baddbmm),
    "softmax": Probe(operators.softmax),
    "elementwise": Probe(operators.elementwise, _FP32),
    "indexing": Probe(operators.indexing),
    "multinomial": Probe(operators.multinomial, _FP32),
    "masked SDPA": Probe(attention.masked, needs=Capability.SDPA),
    "grouped SDPA": Probe(attention.grouped, needs=Capability.SDPA),
    "SDPA, many keys": Probe(attention.many_keys, needs=Capability.SDPA),
    "SDPA, strided values": Probe(attention.strided_values, needs=Capability.SDPA),
    "SDPA, expanded keys": Probe(attention.expanded_keys, needs=Capability.SDPA),
    "SDPA, narrow values": Probe(attention.narrow_values, needs=Capability.SDPA),
    "SDPA, empty row": Probe(attention.empty_row, needs=Capability.SDPA),
    "causal SDPA": Probe(attention.causal, needs=Capability.SDPA),
    "long causal SDPA": Probe(attention.long_causal, needs=Capability.SDPA),
    "portable NF4": Probe(dequantising.portable),
    "bitsandbytes NF4": Probe(dequantising.bitsandbytes, needs=Capability.BITSANDBYTES),
    # Weights that train, and their gradients, are fp32 in every precision.
    "clipping": Probe(updates.clipping, _FP32),
    "AdamW": Probe(updates.plain_adamw, _FP32),
    "fused AdamW": Probe(updates.fused_adamw, _FP32),
    "event timing": Probe(runtime.event_timing, _FP32),
    "free memory": Probe(runtime.free_memory, _FP32),
    "peak memory": Probe(runtime.peak_memory, _FP32),
    **STEP_PROBES,
}


def all_tasks() -> list[Task]:
    return [Task(name, precision) for name, probe in PROBES.items() for precision in probe.precisions]


def run_probe(task: Task, device: Device, subject: Subject) -> Result:
    """Run one probe in this process, which a faulty device can hang or end."""
    probe = PROBES.get(task.name) or Probe(lambda trial: kernels.check_and_time(trial, *subject.kernels[task.name]))
    trial = Trial(device, Precision(task.precision), subject)
    began = perf_counter()

    def result(status: Status, detail: str = "", **more: Any) -> Result:
        return Result(*task, status, detail, trial.gap, trial.limit, perf_counter() - began, **more)

    try:
        if task.precision != "fp32":
            trial.need(Capability(task.precision))
        if probe.needs:
            trial.need(probe.needs)
        probe.run(trial)
        device.synchronize()
    except MissingCapabilityError as error:
        return result("skipped", str(error), why_missing=error.reason)
    except SkipError as reason:
        return result("skipped", str(reason))
    except DisagreementError as error:
        is_rounding = task.precision == "fp32" and (trial.gap or 0) > (trial.limit or 0)
        return result("failed", str(error), module=error.module, advice=blame_tf32(trial.gap) if is_rounding else None)
    except (RuntimeError, TypeError, ValueError, MemoryError) as error:
        if device.is_out_of_memory(error):
            return result("skipped", "there is too little memory for it", repeatable=False)
        return result("failed", f"it raised {type(error).__name__}: {first_line(error)}", repeatable=False)
    return result("passed", kernel_seconds=trial.kernel_seconds)
