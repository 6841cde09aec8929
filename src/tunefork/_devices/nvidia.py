"""NVIDIA GPUs."""

from typing import ClassVar

import torch

from tunefork._devices.cuda import Cuda
from tunefork._devices.host import kernel_module_version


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

    def why_no_native_bf16(self) -> str | None:
        # Without the argument, cards that only emulate bf16 say yes too.
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return None
        return "bf16 is emulated below compute capability 8"
