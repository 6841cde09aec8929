"""The compiled backend. Loading it registers the device with torch."""

import ctypes

from torch_sim._build import built_library

library = ctypes.CDLL(str(built_library()))
library.sim_memory_allocated.restype = ctypes.c_int64


def number(name: str) -> ctypes.c_int64:
    return ctypes.c_int64.in_dll(library, f"sim_{name}")


def flag(name: str) -> ctypes.c_bool:
    return ctypes.c_bool.in_dll(library, f"sim_{name}")
