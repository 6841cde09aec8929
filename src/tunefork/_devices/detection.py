"""Finding the devices that this torch can use, and picking one."""

import re
from pkgutil import resolve_name

import torch
from torch.torch_version import TorchVersion

from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError
from tunefork._devices.amd import Amd
from tunefork._devices.base import Device
from tunefork._devices.cpu import Cpu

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
