"""AMD GPUs, which torch's ROCm build presents as `cuda`."""

from time import perf_counter

import torch

from tunefork._devices.base import Device


class Amd(Device):
    vendor = "AMD"
    fused_adamw = True

    def why_no_native_bf16(self) -> str | None:
        # torch's own query says yes on every card, so only a measurement tells.
        slowdown = self._matmul_seconds(torch.bfloat16) / self._matmul_seconds(torch.float16)
        return f"a bf16 product takes {slowdown:.1f} times as long as an fp16 one" if slowdown > 1.5 else None

    def _matmul_seconds(self, dtype: torch.dtype) -> float:
        square = torch.randn(2048, 2048, dtype=dtype, device=self.torch)
        timings = []
        for _ in range(5):
            self.synchronize()
            start = perf_counter()
            torch.mm(square, square)
            self.synchronize()
            timings.append(perf_counter() - start)
        return min(timings)
