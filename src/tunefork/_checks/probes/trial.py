"""One probe's run in one precision: its inputs, and its comparisons with the CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tunefork._checks.supervisor import Subject
from tunefork._devices import Capability, Device, Precision
from tunefork._devices.precision import matmul_settings
from tunefork._kernels.trials import relative_gap

# Several times what rounding gives in one operation and its gradient, whatever the order of summation.
OPERATION_LIMITS = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
_NATIVE = {"bf16": Capability.NATIVE_BF16, "fp16": Capability.NATIVE_FP16}
_MAX_EMULATED_MULTIPLICATIONS = 2e8

Operation = Callable[..., Tensor]


class DisagreementError(Exception):
    """The device gave a wrong answer."""

    def __init__(self, message: str, module: str | None = None) -> None:
        super().__init__(message)
        self.module = module


class SkipError(Exception):
    """The probe cannot say anything of this device."""


class MissingCapabilityError(SkipError):
    def __init__(self, capability: Capability, reason: str) -> None:
        super().__init__(f"no {capability}: {reason}")
        self.reason = reason


class Trial:
    def __init__(self, device: Device, precision: Precision, subject: Subject) -> None:
        self.device = device
        self.precision = precision
        self.subject = subject
        self.widths = subject.widths
        self.generator = torch.Generator().manual_seed(0)
        self.gap: float | None = None
        self.limit: float | None = None
        self.kernel_seconds: float | None = None

    def random(self, *shape: int) -> Tensor:
        """In fp32 on the host, and already rounded, so that both sides start from the same numbers."""
        return torch.randn(shape, generator=self.generator).to(self.precision.dtype).float()

    def place(self, tensor: Tensor) -> Tensor:
        """A copy on the device; of floats, in the trial's precision."""
        dtype = self.precision.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).to(self.device.torch)

    def need(self, capability: Capability) -> None:
        if reason := self.device.lacks(capability):
            raise MissingCapabilityError(capability, reason)

    def need_speed_for(self, multiplications: float) -> None:
        """An emulated precision can be a hundred times slower than fp32."""
        if multiplications > _MAX_EMULATED_MULTIPLICATIONS and self.precision.name in _NATIVE:
            self.need(_NATIVE[self.precision.name])

    def require(self, holds: bool | Tensor, otherwise: str) -> None:
        if not holds:
            raise DisagreementError(otherwise)

    def judge(self, what: str, gap: float, limit: float) -> None:
        if self.gap is None or self.limit is None or not gap / limit <= self.gap / self.limit:
            self.gap, self.limit = gap if math.isfinite(gap) else None, limit
        self.require(math.isfinite(gap), f"{what} is not finite")
        self.require(gap <= limit, f"{what} is off by {gap:.1e}, over the limit of {limit:.0e}")

    def compare(self, what: str, found: Tensor, expected: Tensor) -> None:
        """The norm shows a small error in many elements, and the worst element a large one in few."""
        found, expected = on_host(found), expected.detach()
        self.require(found.shape == expected.shape, f"{what} has the shape {tuple(found.shape)}")
        worst = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-20))
        self.judge(what, max(relative_gap(found, expected), worst), OPERATION_LIMITS[self.precision.name])

    def check(self, case: str, operation: Operation, *inputs: Tensor, reference: Operation | None = None) -> None:
        """Run `operation` forward and backward on the device, and it or its `reference` on the CPU in fp32."""
        ours = [self.place(each).requires_grad_(each.is_floating_point()) for each in inputs]
        theirs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
        found, expected = operation(*ours), (reference or operation)(*theirs)
        self.compare(f"{case}: the output", found, expected)
        incoming = self.random(*expected.shape)
        found.backward(self.place(incoming).to(found.dtype))
        expected.backward(incoming)
        for number, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
            if our.grad is not None and their.grad is not None:
                self.compare(f"{case}: the gradient of input {number}", our.grad, their.grad)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().float()


# TF32 keeps 10 bits. A larger gap is not its doing.
_LARGEST_GAP = 2e-2


def blame_tf32(gap: float | None) -> str | None:
    """Advice for an fp32 probe that is off by `gap`, if these settings would explain that."""
    settings = matmul_settings()
    precision = settings.pop("precision")
    variables = [name for name, value in settings.items() if value == "1"]
    if gap is None or gap > _LARGEST_GAP or (precision == "highest" and not variables):
        return None
    way_out = f"Unset {' and '.join(variables)}" if variables else 'Leave that precision at "highest"'
    return (
        "The likely cause is not the device: the environment turns on TF32, which rounds fp32 products "
        f"(torch's float32 matmul precision is {precision!r}). {way_out}, or use --precision bf16"
    )
