"""Tuning glibc's allocator, which holds a CPU's tensors. Other C libraries are left as they are."""

import ctypes
import platform
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every pass then pays a page fault for each of their pages."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
