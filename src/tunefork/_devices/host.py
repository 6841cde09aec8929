"""What Linux says of the host's hardware, whether or not torch can use it."""

import platform
from pathlib import Path

_SYS = Path("/sys")


def kernel_module_version(module: str) -> str:
    """A driver that is part of the kernel has the kernel's version."""
    path = _SYS / "module" / module / "version"
    return f"driver {path.read_text().strip()}" if path.exists() else f"kernel {platform.release()}"


def has_card(vendor_id: int) -> bool:
    """Whether a display controller or processing accelerator of this vendor is on the PCI bus."""
    return any(
        int((card / "vendor").read_text(), 16) == vendor_id
        and int((card / "class").read_text(), 16) >> 16 in (0x03, 0x12)
        for card in _SYS.glob("bus/pci/devices/*")
    )
