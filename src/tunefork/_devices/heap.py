"""Tuning glibc's allocator, which holds a CPU's tensors. Other C libraries are left as they are."""

import ctypes
import mmap
import platform
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_NEVER = -1


def keep_freed_memory(expected_bytes: int) -> None:
    """glibc hands large blocks back to the kernel, and every pass then pays a page fault for each of their pages."""
    if not (libc := _glibc()):
        return
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    # Grow the heap once and ask for huge pages there, which spare faults and TLB misses. Untouched, it takes no memory.
    if start := libc.malloc(ctypes.c_size_t(expected_bytes)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(expected_bytes), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> Any:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc
