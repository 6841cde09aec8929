"""Intel GPUs."""

import torch

from tunefork._devices.base import Device


class Intel(Device):
    vendor = "Intel"
    # Fused AdamW computes in float64, which the Arc A-series lacks.
    fused_adamw = False

    def why_no_native_bf16(self) -> str | None:
        # torch's own query only tests conversions to bf16.
        properties = torch.xpu.get_device_properties(self.torch.index)
        return None if properties.has_subgroup_matrix_multiply_accumulate else "this GPU has no matrix units"
