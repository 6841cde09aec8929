"""The host's processor, which `torch.accelerator` does not cover."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tunefork._devices.base import Device
from tunefork._devices.host import keep_freed_memory

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# A product repacks its second operand. With this few rows, as in decoding, that should not be the weight.
_FEW_ROWS = range(4, 65)
# oneDNN keeps a plan for each shape in two caches, which it sizes at its first product. By default they reach 2 GB.
CACHE_LIMITS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
# Each level builds on those before it. The keys are torch's names, and the values are the compiler's.
_VECTOR_LEVELS = (
    {"avx2": "avx2", "fma3": "fma"},
    {f"avx512_{part}": f"avx512{part}" for part in ("f", "bw", "dq", "vl")},
    {"avx512_bf16": "avx512bf16"},
)


class Cpu(Device):
    vendor = "CPU"
    has_bitsandbytes_kernels = True
    is_host = True
    saturating_tokens = 1024
    attention_span = 128
    typical_flops = 2e11
    head_chunk_elements = 2**24
    attends_with_grouped_keys = True
    # Every added row costs its full time here, and `in_use` bounds what oneDNN keeps.
    row_sizes = 128
    tokens_between_waits = 1

    def __init__(self) -> None:
        super().__init__("cpu")

    @cached_property
    def _features(self) -> Mapping[str, Any]:
        return self._ask(lambda: torch.cpu.get_capabilities()) or {}

    @property
    def name(self) -> str:
        return self._features.get("cpu_name") or platform.machine()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        keep_freed_memory()
        for name, value in CACHE_LIMITS.items():
            os.environ.setdefault(name, value)
        yield

    def synchronize(self) -> None:
        """The CPU's operators return when they are done."""

    @cached_property
    def _has_onednn(self) -> bool:
        return bool(self._features.get("avx512_f")) and torch.backends.mkldnn.is_available()

    @cached_property
    def _prefers_onednn(self) -> bool:
        # MKL, torch's fp32 default, leaves AVX-512 unused on AMD, where oneDNN is about twice as fast.
        return "AMD" in self.name and self._has_onednn

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.is_mkldnn:
            return _onednn_linear(x, weight, bias)
        if x.dtype != torch.float32 or not x.numel():
            return super().linear(x, weight, bias)
        if self._has_onednn and x.ndim == 2 and len(x) in _FEW_ROWS and bias is None and weight.is_contiguous():
            # The result is transposed in memory, and pointwise operators keep it so for the next product.
            return _onednn_linear(weight, x, None).T
        return _onednn_linear(x, weight, bias) if self._prefers_onednn else super().linear(x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if self._prefers_onednn and x.dtype == torch.float32:
            return total.add_(self.linear(x, weight))
        return super().add_linear(total, x, weight)

    def prepared_for_few_rows(self, weight: Tensor) -> Tensor:
        is_native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and not self.why_no_native_bf16())
        return torch.ops.mkldnn._reorder_linear_weight(weight) if self._has_onednn and is_native else weight  # noqa: SLF001

    def why_no_compiler(self) -> str | None:
        return None if shutil.which(cpp_compiler()) else f"there is no C++ compiler named {cpp_compiler()}"

    def why_no_native_kernels(self) -> str | None:
        if sys.platform != "linux" or not self._features.get("avx512_bf16"):
            return "the native kernels need Linux, and a CPU with AVX-512's bf16 instructions"
        return self.why_no_compiler()

    def why_no_native_fp32_kernels(self) -> str | None:
        if sys.platform != "linux" or "avx2" not in vector_instructions():
            return "the native kernels need Linux, and a CPU with AVX2"
        return self.why_no_compiler()

    def best_known_kernels(self, precision: str) -> tuple[str, ...]:
        if precision != "bf16":
            return ("native",)
        # torch's products, and so the tiles', run on AMX, which the native kernels do not use.
        return ("tiles", "torch", "native") if self._features.get("amx_bf16") else ("native", "tiles")

    def why_no_native_bf16(self) -> str | None:
        if any(self._features.get(feature) for feature in ("amx_bf16", "avx512_bf16", "bf16")):
            return None
        return "this CPU has no bf16 instructions"

    def why_no_native_fp16(self) -> str | None:
        return "fp16 is slower than fp32 on a CPU"

    def why_no_fused_adamw(self) -> None:
        return None

    def why_no_event_timing(self) -> str:
        return "a CPU needs none: its operators return when they are done"

    def why_no_fsdp(self) -> str | None:
        return self.why_no_collectives()

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def free_memory(self, held_by_other_ranks: int = 0) -> int:
        free = psutil.virtual_memory().available
        # In a container the host's figure is not ours to spend.
        if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
            free = min(free, int(limit) - psutil.Process().memory_info().rss - held_by_other_ranks)
        return free

    def peak_memory(self) -> int:
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def empty_cache(self) -> None:
        """torch keeps no cache of host memory."""


def cpp_compiler() -> str:
    return os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")


def vector_instructions() -> list[str]:
    """Those of this CPU that the native kernels use, as the compiler names them."""
    features = torch.cpu.get_capabilities()
    usable: list[str] = []
    for level in _VECTOR_LEVELS:
        if not all(features.get(name) for name in level):
            break
        usable += level.values()
    return usable


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001 (see `_core/private_api.py`)
