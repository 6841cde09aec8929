"""The number format of a run's matrix products."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tunefork._config.settings import PrecisionName
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._devices.base import Capability, Device

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    name: PrecisionName

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.name]

    @property
    def needs_loss_scaling(self) -> bool:
        return self.name == "fp16"

    def autocast(self, device: Device) -> AbstractContextManager[Any]:
        # A plug-in need not have autocast at all to run in fp32.
        return nullcontext() if self.name == "fp32" else torch.autocast(device.type, self.dtype)


def choose_precision(request: PrecisionName | Literal["auto"], device: Device) -> Choice[Precision]:
    """Tries a half-precision product in this process. `doctor` asks in a child, in case the driver aborts on it."""
    if request == "auto":
        return _fastest_safe_precision(device)
    if request == "fp32":
        return Choice(Precision("fp32"), ASKED_FOR)
    if absent := device.lacks(Capability.BF16) if request == "bf16" else device.lacks(Capability.FP16):
        best = _fastest_safe_precision(device).value
        raise RefusedError(f"{device} cannot train in {request}: {absent}. It can in {best}: pass --precision {best}.")
    if slow := device.lacks(Capability.NATIVE_BF16) if request == "bf16" else device.lacks(Capability.NATIVE_FP16):
        warn(f"{request} may be very slow here: {slow}.")
    return Choice(Precision(request), ASKED_FOR)


def choose_peak_flops(device: Device, precision: Precision) -> Choice[float]:
    """The rate that utilisation is a share of."""
    if precision.name != "fp32" and (published := device.published_flops()):
        return Choice(published, "the maker's figure for dense half-precision products")
    return Choice(device.measured_flops(precision.dtype), f"measured: square products in {precision}")


def _fastest_safe_precision(device: Device) -> Choice[Precision]:
    no_bf16 = device.lacks(Capability.NATIVE_BF16) or device.lacks(Capability.BF16)
    if not no_bf16:
        return Choice(Precision("bf16"), "the device has it natively")
    no_fp16 = device.lacks(Capability.NATIVE_FP16) or device.lacks(Capability.FP16)
    if not no_fp16:
        return Choice(Precision("fp16"), f"loss scaling works, and bf16 is out: {no_bf16}")
    return Choice(Precision("fp32"), f"{no_bf16}; {no_fp16}")


def matmul_settings() -> dict[str, str]:
    """torch's precision for fp32 products, and the variables by which torch or a driver can be told to use TF32."""
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        # torch gives no single answer once a backend has a setting of its own.
        precision = "by backend"
    return {"precision": precision, **{name: os.environ[name] for name in sorted(os.environ) if "TF32" in name}}
