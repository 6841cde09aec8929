"""What a parent asks of the child process that runs probes, and what it hears back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tunefork._config import PrecisionName

# Drivers write to the same stream, so the child's own lines begin with this.
MARK = "tunefork-probe: "
# The first probe in each precision. Even asking whether a device has the precision takes a product.
FOUNDATION = "matmul"
Status = Literal["passed", "failed", "skipped"]


class Task(NamedTuple):
    name: str
    precision: PrecisionName

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}"


@dataclass(frozen=True)
class Widths:
    """The sizes on which a kernel's choice, and so its faults, can depend."""

    hidden: int = 64
    intermediate: int = 176
    heads: int = 4
    key_heads: int = 2
    head_size: int = 64
    vocabulary: int = 384


@dataclass(frozen=True)
class Subject:
    """What is tested."""

    device: str
    widths: Widths = field(default_factory=Widths)
    # The hub name or folder whose config the training steps are built from. None is a small Llama.
    model: str | None = None
    trust_remote_code: bool = False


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
    # A time-out or a lack of memory may be the doing of another process.
    repeatable: bool = True

    @property
    def task(self) -> Task:
        return Task(self.name, self.precision)
