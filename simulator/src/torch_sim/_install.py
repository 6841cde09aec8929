"""Makes the simulator this process's accelerator."""

from contextlib import ExitStack
from typing import Any

import torch

from torch_sim import _autocast, _collectives, _faults, _module, _native
from torch_sim._overrides import Kernel, override
from torch_sim._settings import DEVICES, LACKS, MEMORY, NAME, words

# Never closed: the faults that the environment names last as long as the process.
_standing_faults = ExitStack()
_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    # Autograd sizes its threads by this, perhaps before the mask is read.
    _native.number("device_count").value = DEVICES
    _native.number("memory_cap").value = MEMORY
    for feature in LACKS - {"accelerator_memory"}:
        _native.flag(f"lacks_{feature}").value = True
    _native.library.sim_install_allocator("accelerator_memory" not in LACKS)

    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _autocast.register()
    _collectives.register()
    override(_library, "histc", _histc)
    _standing_faults.enter_context(_faults.faults(*words("TORCH_SIM_FAULTS", _faults.NAMES)))


def _histc(kernel: Kernel, values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Accelerators count integers, as mixtures of experts ask them to, and the CPU's kernel does not."""
    return kernel(values.float(), *args, **kwargs).to(values.dtype)
