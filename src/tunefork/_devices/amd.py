"""AMD GPUs, which torch's ROCm build presents as `cuda`."""

from typing import ClassVar

import torch

from tunefork._devices.cuda import Cuda
from tunefork._devices.host import kernel_module_version


class Amd(Cuda):
    vendor = "AMD"
    # An MI250X card is two devices.
    published_tflops: ClassVar = {
        "MI250X": 191.5, "MI300A": 980.6, "MI300X": 1307, "MI325X": 1307, "MI350X": 2300, "MI355X": 2500,
    }  # fmt: skip

    @property
    def driver(self) -> str:
        return f"ROCm {torch.version.hip}, {kernel_module_version('amdgpu')}"

    def why_no_native_bf16(self) -> str | None:
        # torch's own query says yes on every card, so only a measurement tells.
        slowdown = self.measured_flops(torch.float16) / self.measured_flops(torch.bfloat16)
        return f"a bf16 product takes {slowdown:.1f} times as long as an fp16 one" if slowdown > 1.5 else None
