"""A simulated accelerator for PyTorch. Inert unless the environment variable TORCH_SIM is set."""

import os
from typing import Any

_FORWARDED = frozenset(
    {"faults", "float64_operations", "operator_calls", "physical_index", "set_memory_cap", "synchronizations"}
)


def autoload() -> None:
    """torch calls this at the end of its own import."""
    if _is_asked_for():
        from torch_sim._install import install

        install()


def __getattr__(name: str) -> Any:
    """The simulator's own functions, for callers that do not care whether the device is `sim` or `npu`."""
    if name not in _FORWARDED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _is_asked_for():
        raise AttributeError(f"torch_sim.{name} needs TORCH_SIM=sim in the environment before torch is imported")
    import torch

    return getattr(torch.get_device_module(torch._C._get_privateuse1_backend_name()), name)


def _is_asked_for() -> bool:
    return os.environ.get("TORCH_SIM", "") not in ("", "0")
