"""`torch.sim` or `torch.npu`: the calls that a vendor's module offers, and the simulator's own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_sim import _native
from torch_sim._faults import faults as faults
from torch_sim._settings import DEVICES, LACKS, NAME, visible_devices

_Device = torch.device | str | int | None

Event = torch.Event
Stream = torch.Stream

# Fixed at the first use of a device.
_visible: list[int] | None = None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    driver_version: str = "simulated"


def _lazy_init() -> None:
    """torch calls this before the first use of a device."""
    global _visible
    if _visible is None:
        _visible = visible_devices()
        _native.number("device_count").value = len(_visible)


init = _lazy_init


def _index(device: _Device) -> int:
    _lazy_init()
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != NAME:
            raise ValueError(f"Expected a {NAME} device, but got {device}.")
        device = device.index
    index = current_device() if device is None else device
    if not 0 <= index < device_count():
        raise RuntimeError(f"Invalid device ordinal: {NAME}:{index}, with {device_count()} visible.")
    return index


def is_initialized() -> bool:
    return _visible is not None


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return len(visible_devices() if _visible is None else _visible)


def is_available() -> bool:
    return device_count() > 0


def physical_index(device: _Device = None) -> int:
    """Which of the host's devices a logical one is, given the mask."""
    index = _index(device)
    assert _visible is not None
    return _visible[index]


def current_device() -> int:
    return torch.accelerator.current_device_index()


def set_device(device: _Device) -> None:
    torch.accelerator.set_device_index(_index(device))


def device(device: _Device) -> torch.accelerator.device_index:
    return torch.accelerator.device_index(_index(device))


def get_device_name(device: _Device = None) -> str:
    return get_device_properties(device).name


def get_device_properties(device: _Device = None) -> DeviceProperties:
    _index(device)
    return DeviceProperties("Simulated NPU" if NAME == "npu" else "Simulator", _native.number("memory_cap").value)


def is_bf16_supported() -> bool:
    return "bf16" not in LACKS


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16] if is_bf16_supported() else [torch.float16]


def synchronize(device: _Device = None) -> None:
    torch.accelerator.synchronize(_index(device))


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> torch.Stream:
    """A context in which `stream` is the current one."""
    return current_stream() if stream is None else stream


def memory_allocated(device: _Device = None) -> int:
    return _native.library.sim_memory_allocated(_index(device), False)


def max_memory_allocated(device: _Device = None) -> int:
    return _native.library.sim_memory_allocated(_index(device), True)


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def reset_peak_memory_stats(device: _Device = None) -> None:
    _native.library.sim_reset_peak(_index(device))


def mem_get_info(device: _Device = None) -> tuple[int, int]:
    if "free_memory" in LACKS:
        raise RuntimeError("This device cannot report its free memory.")
    total = get_device_properties(device).total_memory
    return max(total - memory_allocated(device), 0), total


def empty_cache() -> None:
    """The allocator keeps no cache."""


def set_memory_cap(size: int) -> None:
    """Give each device this many bytes. Tensors that already exist stay."""
    _native.number("memory_cap").value = size


def _generator(index: int) -> torch.Generator:
    return torch.ops.torch_sim.default_generator(index)


def manual_seed(seed: int) -> None:
    _generator(_index(None)).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    # `torch.manual_seed` comes here, and must not fix the mask.
    for index in range(device_count() if is_initialized() else DEVICES):
        _generator(index).manual_seed(seed)


def initial_seed() -> int:
    return _generator(_index(None)).initial_seed()


def get_rng_state(device: _Device = None) -> Tensor:
    return _generator(_index(device)).get_state()


def set_rng_state(new_state: Tensor, device: _Device = None) -> None:
    _generator(_index(device)).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def operator_calls() -> int:
    """Kernels and copies so far, on all devices. Views and allocations are none."""
    return _native.number("operator_calls").value


def float64_operations() -> int:
    """Kernels and allocations so far that had a float64 tensor on a device."""
    return _native.number("float64_operations").value


def synchronizations() -> int:
    """How often the host has waited for a device: by asking to, or by reading a result."""
    return _native.number("synchronizations").value
