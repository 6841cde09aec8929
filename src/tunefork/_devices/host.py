"""The host's side: what Linux says of its hardware, tuning its allocator, and sending its values to a device."""

import ctypes
import platform
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER = -1
_LARGE_BLOCK, _MAX_MAPPINGS = 2**18, 65536


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every pass then pays a page fault for each of their pages."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)


def stop_keeping_large_blocks(least_bytes: int = _LARGE_BLOCK) -> None:
    """For when memory counts more than speed: among small blocks that stay, freed large ones are poorly reused."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, _MAX_MAPPINGS)
        libc.mallopt(_M_MMAP_THRESHOLD, least_bytes)


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def upload(values: np.ndarray | Tensor, place: torch.device) -> Tensor:
    """Integers arrive as int64, which indexing needs."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values.astype(np.int64 if values.dtype.kind in "iu" else values.dtype))
    # A copy from pageable memory may wait for all queued work. CUDA and ROCm keep pinned memory until it has been read.
    # MPS reads it later, when it may have been freed, and of other backends it is not known.
    return values.pin_memory().to(place, non_blocking=True) if place.type == "cuda" else values.to(place)
