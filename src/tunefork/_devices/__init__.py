"""The one home of vendor code. Callers ask a `Device` for a capability, never for its vendor."""

from tunefork._devices.base import Capability, Device
from tunefork._devices.cpu import Cpu
from tunefork._devices.detection import choose_device, find_accelerators, unusable_accelerators
from tunefork._devices.host import return_freed_memory, stop_keeping_large_blocks, upload
from tunefork._devices.precision import Precision, choose_peak_flops, choose_precision

__all__ = [
    "Capability",
    "Cpu",
    "Device",
    "Precision",
    "choose_device",
    "choose_peak_flops",
    "choose_precision",
    "find_accelerators",
    "return_freed_memory",
    "stop_keeping_large_blocks",
    "unusable_accelerators",
    "upload",
]
