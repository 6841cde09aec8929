"""Huawei Ascend NPUs, through the torch_npu plug-in."""

from tunefork._devices.base import Device


class Ascend(Device):
    vendor = "Ascend"
    # The fused attention kernel takes no additive mask.
    needs_boolean_mask = True

    def why_no_bf16(self) -> str | None:
        return self.why_no_native_bf16() or super().why_no_bf16()

    def why_no_native_bf16(self) -> str | None:
        return None if self.module.is_bf16_supported() else "Ascend has bf16 from the 910B on"

    def why_no_fsdp(self) -> str | None:
        return "torch_npu does not support it on the 950DT" if "950DT" in self.name else super().why_no_fsdp()
