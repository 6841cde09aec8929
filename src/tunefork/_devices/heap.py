"""Tuning glibc's allocator, which holds a CPU's tensors. Other C libraries are left as they are."""

import ctypes
import platform
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NEVER = -1
_LARGE_BLOCK, _MOST_MAPPINGS = 2**18, 65536


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and every pass then pays a page fault for each of their pages."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)


def stop_keeping_large_blocks() -> None:
    """For when memory counts more than speed: among small blocks that stay, freed large ones are poorly reused."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, _MOST_MAPPINGS)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
