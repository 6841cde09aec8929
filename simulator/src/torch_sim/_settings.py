"""The environment variables that describe the device."""

import os
import re
from collections.abc import Collection
from itertools import pairwise

_NAMES = {"1": "sim", "sim": "sim", "npu": "npu"}
_FEATURES = ("bf16", "float64", "free_memory", "accelerator_memory", "events")
_MAX_DEVICES = 64  # kMaxDevices in csrc/sim.h


def words(variable: str, known: Collection[str]) -> list[str]:
    found = os.environ.get(variable, "").replace(",", " ").split()
    if unknown := [word for word in found if word not in known]:
        raise ValueError(f"{variable} has unknown words: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    return found


def _number(variable: str, default: int, highest: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal() or int(text) > highest:
        raise ValueError(f"{variable} must be a whole number from 0 to {highest}, not {text!r}.")
    return int(text)


def _name() -> str:
    if (asked := os.environ["TORCH_SIM"]) not in _NAMES:
        raise ValueError(f"TORCH_SIM must be sim or npu, not {asked!r}.")
    return _NAMES[asked]


NAME = _name()
DEVICES = _number("TORCH_SIM_DEVICES", 4, _MAX_DEVICES)
MEMORY = _number("TORCH_SIM_MEMORY", 8 * 2**30, 2**63 - 1)
LACKS = frozenset(words("TORCH_SIM_LACKS", _FEATURES))


def visible_devices() -> list[int]:
    """The physical devices that the mask leaves now, in logical order."""
    mask = os.environ.get("ASCEND_RT_VISIBLE_DEVICES" if NAME == "npu" else "SIM_VISIBLE_DEVICES")
    if mask is None:
        return list(range(DEVICES))
    # The list ends at the first entry that names no device. For Ascend, a space ends it too.
    entries = re.split(r"[^\d,]", mask)[0].split(",") if NAME == "npu" else mask.split(",")
    visible = []
    for entry in entries:
        if not entry.strip().isdecimal() or int(entry) >= DEVICES:
            break
        visible.append(int(entry))
    if NAME == "npu":
        return visible if all(a < b for a, b in pairwise(visible)) else []
    return visible if len(set(visible)) == len(visible) else []
