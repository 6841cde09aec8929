"""What Linux says of the host's hardware, whether or not torch can use it."""

import platform
from pathlib import Path

_SYS = Path("/sys")
_DISPLAY, _ACCELERATOR = 0x03, 0x12


def kernel_module_version(module: str) -> str:
    """A driver that is part of the kernel has the kernel's version."""
    path = _SYS / "module" / module / "version"
    return f"driver {path.read_text().strip()}" if path.exists() else f"kernel {platform.release()}"


def has_card(vendor_id: int) -> bool:
    """Whether a display controller or processing accelerator of this vendor is on the PCI bus."""
    # Huawei's display controllers are the management chips of its servers.
    kinds = (_ACCELERATOR,) if vendor_id == 0x19E5 else (_DISPLAY, _ACCELERATOR)
    return any(
        _read_hex(card / "vendor") == vendor_id and _read_hex(card / "class") >> 16 in kinds
        for card in _SYS.glob("bus/pci/devices/*")
    )


def _read_hex(path: Path) -> int:
    return int(path.read_text(), 16)
