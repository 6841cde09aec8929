"""Accelerators that the host has and the installed torch cannot use."""

import os
import platform
import sys
from dataclasses import dataclass

import torch

from tunefork._devices.detection import find_accelerators, vendor_of
from tunefork._devices.host import has_card


@dataclass(frozen=True)
class _Maker:
    vendor: str
    pci_id: int
    masks: tuple[str, ...]
    install: str
    driver: str


_MAKERS = (
    _Maker("NVIDIA", 0x10DE, ("CUDA_VISIBLE_DEVICES",), "Install a CUDA build of torch.", "`nvidia-smi`"),
    _Maker(
        "AMD",
        0x1002,
        ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        "If ROCm supports the card, install a ROCm build of torch.",
        "`rocminfo`",
    ),
    _Maker(
        "Intel",
        0x8086,
        ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
        "If it is an Arc or a Data Center GPU, install an XPU build of torch.",
        "`clinfo`",
    ),
    _Maker(
        "Ascend",
        0x19E5,
        ("ASCEND_RT_VISIBLE_DEVICES",),
        "Install CANN, source its set_env.sh, and install torch-npu beside the CPU build of the same torch.",
        "`npu-smi info`",
    ),
)


def unusable_accelerators() -> list[str]:
    """For each vendor whose card torch does not offer, what is wrong and how to mend it."""
    usable = {device.vendor for device in find_accelerators()}
    if sys.platform == "darwin" and platform.machine() == "arm64" and "Apple" not in usable:
        return [
            f"This Mac has an Apple GPU that torch {torch.__version__} cannot use. Update macOS and reinstall torch."
        ]
    # Beside a working accelerator, another vendor's card is most likely there for the screen.
    return [] if usable else [_explain(maker) for maker in _MAKERS if has_card(maker.pci_id)]


def _explain(maker: _Maker) -> str:
    problem = f"This host has an {maker.vendor} accelerator that torch {torch.__version__} cannot use"
    if _built_for() != maker.vendor:
        return f"{problem}: it was not built for it. {maker.install}"
    if masks := [f"{name}={os.environ[name]!r}" for name in maker.masks if name in os.environ]:
        return f"{problem}: {' and '.join(masks)} may hide it. Correct that, or unset it."
    return f"{problem}: the driver does not answer. Check that {maker.driver} lists it, and that the driver is recent."


def _built_for() -> str | None:
    built = torch.accelerator.current_accelerator()
    return None if built is None else vendor_of(built.type).vendor
