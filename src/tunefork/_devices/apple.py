"""Apple GPUs, through Metal. Before torch 2.13 the memory calls of `torch.accelerator` fail on them."""

import platform

import torch

from tunefork._devices.base import Device


class Apple(Device):
    vendor = "Apple"
    has_bitsandbytes_kernels = True
    # The GPU shares the host's memory, and is small beside a data-centre card.
    saturating_tokens = 2048
    typical_flops = 3e12
    head_chunk_elements = 2**25
    _highest_reading = 0

    @property
    def name(self) -> str:
        return self._ask(lambda: torch.backends.mps.get_name()) or "Apple GPU"

    @property
    def driver(self) -> str:
        return f"macOS {platform.mac_ver()[0]}"

    def why_no_bf16(self) -> str | None:
        return self.why_no_native_bf16() or super().why_no_bf16()

    def why_no_native_bf16(self) -> str | None:
        return None if torch.backends.mps.is_macos_or_newer(14, 0) else "bf16 needs macOS 14 or later"

    def why_no_causal_flag(self) -> str:
        return "in half precision, Metal's has let tokens see up to three later ones"

    def why_no_compiler(self) -> None:
        return None

    def why_no_event_timing(self) -> str:
        return "reading a Metal event's time can hang"

    def why_no_collectives(self) -> str:
        return "no collective backend takes Metal tensors"

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def free_memory(self) -> int:
        self.empty_cache()
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()

    def peak_memory(self) -> int:
        # Metal has no peak counter. The driver's figure includes cached blocks, so it stays near the peak.
        self._highest_reading = max(self._highest_reading, torch.mps.driver_allocated_memory())
        return self._highest_reading
