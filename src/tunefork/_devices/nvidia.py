"""NVIDIA GPUs."""

import torch

from tunefork._devices.base import Device


class Nvidia(Device):
    vendor = "NVIDIA"
    fused_adamw = True

    def why_no_native_bf16(self) -> str | None:
        # Without the argument, cards that only emulate bf16 say yes too.
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return None
        return "bf16 is emulated below compute capability 8"
