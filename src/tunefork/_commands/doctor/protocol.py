"""What a parent asks of the child process that runs probes, and what it hears back."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from tunefork._config.settings import PrecisionName
from tunefork._kernels.widths import Widths

# Drivers write to the same stream, so the child's own lines begin with this.
MARK = "tunefork-probe: "
# The first probe in each precision. Even asking whether a device has the precision takes a product.
FOUNDATION = "matmul"
SECONDS_FOR_A_PROBE = 60
Status = Literal["passed", "failed", "skipped"]


class Task(NamedTuple):
    name: str
    precision: PrecisionName

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}"


@dataclass(frozen=True)
class Subject:
    """What is tested."""

    device: str
    widths: Widths = field(default_factory=Widths)
    # The hub name or folder whose config the training steps are built from. None is a small Llama.
    model: str | None = None
    trust_remote_code: bool = False
    # Before a run: whatever the widths, the host holds and computes little.
    quick: bool = False
    # By a task's name, the operator and the kernel, as "module:name", that it is to check and time.
    kernels: dict[str, tuple[str, str]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Result:
    name: str
    precision: PrecisionName
    status: Status
    detail: str = ""
    # Of the comparison that came nearest to its limit, or broke it. None where there is no finite one.
    gap: float | None = None
    limit: float | None = None
    seconds: float = 0.0
    # In a training step, where the device first departs from the CPU.
    module: str | None = None
    # An error, a crash, a time-out or a lack of memory may be the doing of another process.
    repeatable: bool = True
    # The cause and the way out, where a failure is likely not the device's fault.
    advice: str | None = None
    # Of a probe that was skipped for want of a capability: why the device lacks it.
    why_missing: str | None = None
    # Of a kernel that passed: one forward and backward call.
    kernel_seconds: float | None = None

    @property
    def task(self) -> Task:
        return Task(self.name, self.precision)

    def for_report(self) -> dict[str, Any]:
        unreported = "repeatable", "why_missing", "kernel_seconds"
        return {name: value for name, value in asdict(self).items() if name not in unreported}
