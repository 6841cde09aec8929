"""Finding the host's devices, picking one, and explaining those that the installed torch cannot use."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pkgutil import resolve_name

import torch
from torch.torch_version import TorchVersion

from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError
from tunefork._devices.amd import Amd
from tunefork._devices.base import Device
from tunefork._devices.cpu import Cpu
from tunefork._devices.host import has_card

_OLDEST_TORCH = "2.11.0a0"  # Vendors ship pre-release builds.
# By torch's device type. Named and not imported, so that a new vendor is one line here.
_VENDORS = {
    "cuda": "tunefork._devices.nvidia:Nvidia",
    "xpu": "tunefork._devices.intel:Intel",
    "npu": "tunefork._devices.ascend:Ascend",
    "mps": "tunefork._devices.apple:Apple",
}


def vendor_of(device_type: str) -> type[Device]:
    if device_type == "cuda" and torch.version.hip:
        return Amd
    return resolve_name(_VENDORS[device_type]) if device_type in _VENDORS else Device


def find_accelerators() -> list[Device]:
    # Without the check, torch names what it was built for even where no such device is present.
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return []
    return [vendor_of(found.type)(found.type, index) for index in range(torch.accelerator.device_count())]


def choose_device(request: str, index: int | None = None) -> Choice[Device]:
    """`index` is that of a rank on its host, where there are several."""
    if TorchVersion(torch.__version__) < _OLDEST_TORCH:
        raise RefusedError(f"tunefork needs torch 2.11 or later, and found {torch.__version__}. Install a newer build.")
    request = request.strip().lower()
    if request == "cpu":
        return Choice(Cpu(), ASKED_FOR)
    accelerators = find_accelerators()
    if index is not None and ":" in request:
        raise RefusedError(f"--device {request} would put every rank on one device. Leave out the index.")
    if accelerators and (index or 0) >= len(accelerators):
        raise RefusedError(f"This host has more ranks than its {len(accelerators)} visible devices. Start fewer.")
    if request == "auto":
        if accelerators:
            return Choice(accelerators[index or 0], "the accelerator that torch can use")
        return Choice(Cpu(), f"torch {torch.__version__} finds no accelerator")
    if match := re.fullmatch(r"(\w+)(?::(\d+))?", request):
        for device in accelerators:
            names = {device.type, "rocm"} if isinstance(device, Amd) else {device.type}
            if match[1] in names and device.torch.index == int(match[2] or index or 0):
                return Choice(device, ASKED_FOR)
    found = ", ".join(map(str, [*accelerators, Cpu()]))
    raise RefusedError(
        f"There is no device {request!r}: torch {torch.__version__} finds {found}. "
        "Pass one of those to --device, or install your vendor's build of torch."
    )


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
