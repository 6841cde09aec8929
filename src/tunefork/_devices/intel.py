"""Intel GPUs."""

import torch

from tunefork._devices.base import Device


class Intel(Device):
    vendor = "Intel"
    has_bitsandbytes_kernels = True
    runs_triton = True

    def why_no_float64(self) -> str | None:
        return None if torch.xpu.get_device_properties(self.torch.index).has_fp64 else "this GPU has no float64 units"

    def why_no_fused_adamw(self) -> str | None:
        return "it computes in float64, which this GPU lacks" if self.why_no_float64() else None

    def published_flops(self) -> float | None:
        if "Max 1550" not in self.name:
            return None
        return 512 * torch.xpu.get_device_properties(self.torch.index).max_compute_units * 1.3e9

    def why_no_native_bf16(self) -> str | None:
        # torch's own query only tests conversions to bf16.
        properties = torch.xpu.get_device_properties(self.torch.index)
        return None if properties.has_subgroup_matrix_multiply_accumulate else "this GPU has no matrix units"
