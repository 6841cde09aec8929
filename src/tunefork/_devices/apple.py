"""Apple GPUs, through Metal. Before torch 2.13 the memory calls of `torch.accelerator` fail on them."""

import torch

from tunefork._devices.base import Device


class Apple(Device):
    vendor = "Apple"
    # The GPU shares the host's memory, and is small beside a data-centre card.
    saturating_tokens = 2048
    head_chunk_elements = 2**25
    # In half precision `is_causal=True` has let tokens see up to three later ones. An explicit mask does not.
    trusts_causal_flag = False
    _highest_reading = 0

    @property
    def name(self) -> str:
        return self._ask(lambda: torch.backends.mps.get_name()) or "Apple GPU"

    def why_no_bf16(self) -> str | None:
        return self.why_no_native_bf16() or super().why_no_bf16()

    def why_no_native_bf16(self) -> str | None:
        return None if torch.backends.mps.is_macos_or_newer(14, 0) else "bf16 needs macOS 14 or later"

    def free_memory(self) -> int:
        self.empty_cache()
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()

    def peak_memory(self) -> int:
        # Metal has no peak counter. The driver's figure includes cached blocks, so it stays near the peak.
        self._highest_reading = max(self._highest_reading, torch.mps.driver_allocated_memory())
        return self._highest_reading
