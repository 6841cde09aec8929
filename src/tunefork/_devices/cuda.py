"""What NVIDIA's and AMD's GPUs share, since torch presents both as `cuda`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tunefork._devices.base import Device


class Cuda(Device):
    has_bitsandbytes_kernels = True
    runs_triton = True

    @property
    def collective_backend(self) -> str:
        # The builds for Windows have no NCCL, and gloo takes their tensors.
        return "nccl" if torch.distributed.is_nccl_available() else "gloo"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Without cuDNN's attention, in transformers' own calls too.

        It plans each new shape for 55 ms or more, and has given NaN gradients under a mask.
        """
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            with super().in_use():
                yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        stream, graph, current = self._capturing_stream, torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream.wait_stream(current)
        mode = torch.cuda.get_sync_debug_mode()
        try:
            # A step that waits for the device must fail here: a capture that fails can spoil the process.
            torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(stream):
                first = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            current.wait_stream(stream)
        # This also empties the allocator's cache, which alone frees the memory of earlier graphs.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = step()

        def replay() -> Tensor:
            graph.replay()
            return output

        return first, replay

    @cached_property
    def _capturing_stream(self) -> Any:
        """One for all captures, since each stream gets a cuBLAS workspace of its own."""
        return torch.cuda.Stream(self.torch)

    def why_no_varlen(self) -> str | None:
        return None if torch.backends.cuda.is_flash_attention_available() else "this torch has no FlashAttention"

    def best_known_kernels(self, precision: str) -> tuple[str, ...]:
        # FlashAttention skips the masked pairs that SDPA's blocks compute, takes one launch, and compiles nothing.
        return ("varlen",)

    def why_no_flex_attention(self) -> str:
        return "the Triton kernel does the same here, and compiles sooner"

    def why_no_graphs(self) -> None:
        return None

    def why_no_fused_adamw(self) -> None:
        return None
