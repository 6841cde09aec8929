"""Each vendor's way of confining a process to some devices.

A child's mask replaces its parent's and does not nest, so a logical index is looked up in the inherited mask.
"""

import re
from collections.abc import Mapping, Sequence

from tunefork._core.errors import RefusedError
from tunefork._devices.amd import Amd
from tunefork._devices.ascend import Ascend
from tunefork._devices.base import Device
from tunefork._devices.intel import Intel
from tunefork._devices.nvidia import Nvidia

# Any other type is taken to read <TYPE>_VISIBLE_DEVICES, as cuda, mlu and musa do.
_VARIABLES = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK", "hpu": "HABANA_VISIBLE_MODULES"}


class Mask:
    """A comma list whose order is the devices' order. Entries stay strings, which keeps UUIDs working."""

    def __init__(self, device: Device, inherited: Mapping[str, str]) -> None:
        self.device = device
        self.inherited = inherited
        self.variable = _VARIABLES.get(device.type, f"{device.type.upper()}_VISIBLE_DEVICES")

    def order(self, indices: Sequence[int]) -> list[int]:
        """These logical devices, in the order in which a child will number them."""
        return list(indices)

    def environment(self, indices: Sequence[int]) -> dict[str, str]:
        return {self.variable: ",".join(self._entry(index) for index in self.order(indices))}

    def physical_name(self, index: int) -> str:
        """The same for one device under every mask."""
        return self._entry(index)

    def _entry(self, index: int) -> str:
        return self._look_up(self.variable, index)

    def _entries(self, variable: str) -> list[str]:
        return [entry.strip() for entry in self.inherited.get(variable, "").split(",") if entry.strip()]

    def _look_up(self, variable: str, index: int) -> str:
        return self._pick(self._entries(variable), index, variable)

    def _pick(self, entries: Sequence[str], index: int, variable: str) -> str:
        if not entries:
            return str(index)
        if index >= len(entries):
            raise RefusedError(f"There is no device {index} within {variable}={self.inherited[variable]}.")
        return entries[index]


class _NvidiaMask(Mask):
    def physical_name(self, index: int) -> str:
        # An index is not enough: under a scheduler's cgroups, every job's first GPU is number 0.
        entry = self._entry(index)
        if entry.startswith("MIG-"):
            return entry
        return str(self.device.module.get_device_properties(index).uuid)


class _AscendingMask(Mask):
    def order(self, indices: Sequence[int]) -> list[int]:
        return sorted(indices)


class _RocmMask(Mask):
    """ROCR's mask applies first and is left alone. HIP's, or else CUDA's, counts within what ROCR leaves."""

    def environment(self, indices: Sequence[int]) -> dict[str, str]:
        value = ",".join(self._entry(index) for index in indices)
        return {"HIP_VISIBLE_DEVICES": value, "CUDA_VISIBLE_DEVICES": value}

    def physical_name(self, index: int) -> str:
        entry = self._entry(index)
        return self._look_up("ROCR_VISIBLE_DEVICES", int(entry)) if entry.isdecimal() else entry

    def _entry(self, index: int) -> str:
        return self._look_up("HIP_VISIBLE_DEVICES" if self._entries("HIP_VISIBLE_DEVICES") else self.variable, index)


class _LevelZeroMask(_AscendingMask):
    """The driver ignores the list's order. oneAPI's selector then counts within what the mask leaves."""

    _SELECTOR = "ONEAPI_DEVICE_SELECTOR"

    def environment(self, indices: Sequence[int]) -> dict[str, str]:
        # The selector's numbers are folded into the mask; left as they are, they would select a second time.
        return super().environment(indices) | ({self._SELECTOR: "level_zero:*"} if self._selected() else {})

    def _entry(self, index: int) -> str:
        index = int(self._pick(self._selected(), index, self._SELECTOR))
        by_card = self.inherited.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
        devices: dict[str, list[str]] = {}
        for entry in sorted(self._entries(self.variable), key=_numbers):
            devices.setdefault(entry.partition(".")[0] if by_card else entry, []).append(entry)
        return self._pick([",".join(tiles) for tiles in devices.values()], index, self.variable)

    def _selected(self) -> list[str]:
        selector = self.inherited.get(self._SELECTOR, "").strip()
        if re.fullmatch(r"(level_zero|\*):\d+(,\d+)*", selector):
            return [str(number) for number in sorted(set(_numbers(selector)))]
        if re.search(r"[\d.]", selector):
            raise RefusedError(
                f"Devices cannot be chosen within {self._SELECTOR}={selector}. "
                f"Write it as in level_zero:0,1, or use {self.variable}."
            )
        return []


_MASKS: dict[type[Device], type[Mask]] = {
    Nvidia: _NvidiaMask,
    Amd: _RocmMask,
    Intel: _LevelZeroMask,
    Ascend: _AscendingMask,
}


def mask_for(device: Device, inherited: Mapping[str, str]) -> Mask:
    return _MASKS.get(type(device), Mask)(device, inherited)


def interface_variables(device: Device, is_one_host: bool) -> list[str]:
    """The variables that tie a job's collectives to the network interface on which its hosts met."""
    # Between hosts a vendor's library may know a faster network, so the choice is left to it.
    vendors = {"cuda": ["NCCL_SOCKET_IFNAME"], "xpu": ["CCL_KVS_IFACE"]}
    return ["GLOO_SOCKET_IFNAME", *(vendors.get(device.type, []) if is_one_host else [])]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
