"""NVIDIA GPUs."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import ClassVar

import torch
from torch.nn import attention

from tunefork._core.errors import first_line
from tunefork._core.private_api import set_allocator
from tunefork._core.terminal import warn
from tunefork._devices.cuda import Cuda
from tunefork._devices.host import kernel_module_version

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def allocator_settings() -> dict[str, str]:
    """Shapes vary from step to step, which would fragment segments of a fixed size. A user's own settings stay."""
    # Windows cannot map memory this way, and its Linux subsystem has failed at it.
    can_expand = platform.system() == "Linux" and "microsoft" not in platform.release().lower()
    is_set = any(name in os.environ for name in _ALLOCATOR_VARIABLES)
    return {_ALLOCATOR_VARIABLES[0]: "expandable_segments:True"} if can_expand and not is_set else {}


class Nvidia(Cuda):
    vendor = "NVIDIA"
    published_tflops: ClassVar = {
        "A30": 165, "A40": 149.7, "A100": 312, "A800": 312, "RTX A6000": 154.85,
        "L4": 121, "L20": 119.5, "L40": 181, "L40S": 362,
        "H20": 148, "H100": 989, "H100 NVL": 835, "H100 PCIe": 756, "H200": 989, "H200 NVL": 836,
        "B200": 2250, "B300": 2250, "GB200": 2500, "GB300": 2500,
        "RTX 3090": 71, "RTX 4090": 165.2, "RTX 5090": 209.5,
    }  # fmt: skip

    @property
    def driver(self) -> str:
        return f"CUDA {torch.version.cuda}, {kernel_module_version('nvidia')}"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for settings in allocator_settings().values():
            set_allocator(settings)
        with super().in_use(), self._with_flash_attention_3():
            yield

    @contextmanager
    def _with_flash_attention_3(self) -> Iterator[None]:
        """torch uses it for `varlen_attn` and SDPA only when asked. It is a package of its own, and only for Hopper.

        The probes and the kernel checks run under it too. An implementation that the user has activated stays.
        """
        is_offered = find_spec("flash_attn_interface") and torch.cuda.get_device_capability(self.torch)[0] == 9
        with ExitStack() as stack:
            if is_offered and not attention.current_flash_attention_impl():
                try:
                    attention.activate_flash_attention_impl("FA3")
                    stack.callback(attention.restore_flash_attention_impl)
                except (ImportError, OSError, RuntimeError) as error:
                    warn(f"FlashAttention-3 does not load, so this job uses torch's own version: {first_line(error)}")
            yield

    @property
    def _is_before_ampere(self) -> bool:
        return torch.cuda.get_device_capability(self.torch)[0] < 8

    def why_no_compiler(self) -> str | None:
        return super().why_no_triton()

    def why_no_triton(self) -> str | None:
        too_old = "below compute capability 8, its backward pass does not fit the shared memory"
        return too_old if self._is_before_ampere else super().why_no_triton()

    def why_no_varlen(self) -> str | None:
        return "FlashAttention needs compute capability 8" if self._is_before_ampere else super().why_no_varlen()

    def why_no_native_bf16(self) -> str | None:
        # Without the argument, cards that only emulate bf16 say yes too.
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return None
        return "bf16 is emulated below compute capability 8"
