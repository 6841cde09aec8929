"""What every device offers, built on `torch.accelerator` so that it serves any plug-in as it is."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from enum import StrEnum
from importlib.util import find_spec
from time import perf_counter
from types import ModuleType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from tunefork._core.errors import first_line


class Capability(StrEnum):
    """`Device.lacks` answers for each, through the method named `why_no_<value>`."""

    BF16 = "bf16"
    NATIVE_BF16 = "native_bf16"
    # With loss scaling.
    FP16 = "fp16"
    NATIVE_FP16 = "native_fp16"
    FLOAT64 = "float64"
    # Without it, attention is the model's own eager one.
    SDPA = "sdpa"
    # SDPA's `is_causal`. Without it, the forest uses masks and the plain forward eager attention.
    CAUSAL_FLAG = "causal_flag"
    # An SDPA that keeps no scores for the backward pass. Without it, the forest's attention goes by tiles.
    FUSED_ATTENTION = "fused_attention"
    # What the candidates in `_kernels/candidates.py` need.
    COMPILER = "compiler"
    TRITON = "triton"
    VARLEN = "varlen"
    FLEX_ATTENTION = "flex_attention"
    NATIVE_KERNELS = "native_kernels"
    NATIVE_FP32_KERNELS = "native_fp32_kernels"
    # Capturing a decoding step's kernels once, and replaying them.
    GRAPHS = "graphs"
    FUSED_ADAMW = "fused_adamw"
    # Its NF4 kernels. Without them, `--quantize nf4` uses torch's own operators.
    BITSANDBYTES = "bitsandbytes"
    EVENT_TIMING = "event_timing"
    COLLECTIVES = "collectives"
    FSDP = "fsdp"
    FREE_MEMORY = "free_memory"
    PEAK_MEMORY = "peak_memory"


_OUT_OF_MEMORY = (
    *("out of memory", "can't allocate memory", "not enough memory"),
    "PT_DEVMEM Allocation failed",  # Gaudi
    "Invalid buffer size",  # Metal, for one tensor that is too large
    *("UR_RESULT_ERROR_OUT_OF_RESOURCES", "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),  # Intel
)


class Device:
    """One device. A vendor's subclass holds only what differs.

    A method named `why_no_…` returns None where the device has that capability, and otherwise the reason.
    A reading that the device cannot give is None, never zero.
    """

    vendor: ClassVar[str] = "unknown"
    # Its memory is the host's, which all ranks on the host share.
    is_host: ClassVar[bool] = False
    # Tokens in a pass that keep the device busy; more would only cost memory.
    saturating_tokens: ClassVar[int] = 8192
    # Short sequences share one masked attention call up to this many tokens: a launch costs more than masked work.
    attention_span: ClassVar[int] = 1024
    # What such a device sustains in training, to within a few times. It only tells a long run from a short one.
    typical_flops: ClassVar[float] = 3e13
    # The most logits that exist at once.
    head_chunk_elements: ClassVar[int] = 2**27
    # A pass's rows are rounded up to this many sizes between one power of two and the next. Libraries plan, tune or
    # compile for each shape that they meet, and keep the result.
    row_sizes: ClassVar[int] = 32
    # Tokens that are decoded between two looks for a stop token, each of which waits for the device.
    tokens_between_waits: ClassVar[int] = 8
    # Whether `torch.compile` builds its kernels with Triton.
    runs_triton: ClassVar[bool] = False
    needs_boolean_mask: ClassVar[bool] = False
    # Elsewhere, fewer key heads than query heads can send SDPA to its quadratic-memory kernel.
    attends_with_grouped_keys: ClassVar[bool] = False
    # Elsewhere bitsandbytes falls back on torch's own operators, as the portable NF4 path does.
    has_bitsandbytes_kernels: ClassVar[bool] = False
    # Dense half-precision TFLOP/s by a part of the device's name. The longest match counts.
    published_tflops: ClassVar[Mapping[str, float]] = {}

    def __init__(self, type: str, index: int | None = None) -> None:
        self.type = type
        self.torch = torch.device(type) if index is None else torch.device(type, index)
        self._lacking: dict[Capability, str | None] = {}
        # What is used only once a probe has shown it to be right.
        self.proven: set[Capability] = set()
        # By operator, the kernel that was chosen in place of the reference.
        self.kernels: dict[str, str] = {}
        # The run's, once that is known.
        self.attention_dtype = torch.float32

    def __str__(self) -> str:
        return f"{self.torch} ({self.name})"

    @property
    def module(self) -> ModuleType:
        return torch.get_device_module(self.type)

    @property
    def name(self) -> str:
        return self._ask(lambda: self.module.get_device_name(self.torch.index)) or self.type

    @property
    def driver(self) -> str | None:
        """The versions of what lies between torch and the hardware."""
        return self._ask(lambda: str(self.module.get_device_properties(self.torch.index).driver_version))

    @property
    def collective_backend(self) -> str:
        return torch.distributed.get_default_backend_for_device(self.type)

    def lacks(self, capability: Capability) -> str | None:
        """Why the device cannot do this; None if it can."""
        if capability not in self._lacking:
            self._lacking[capability] = getattr(self, f"why_no_{capability}")()
        return self._lacking[capability]

    def withdraw(self, capability: Capability, reason: str | None) -> None:
        """Stop offering what a probe has shown to be wrong. With no reason, take a probe's word that it is there."""
        self._lacking[capability] = reason

    def configured(self, attention_dtype: torch.dtype, verdicts: Mapping[Capability, str | None]) -> Self:
        """A copy for one job. `verdicts` are the probes': why a capability is wrong, or None where it is proven."""
        device = copy(self)
        device.attention_dtype, device._lacking = attention_dtype, {**self._lacking, **verdicts}  # noqa: SLF001
        device.proven = {capability for capability, reason in verdicts.items() if reason is None}
        return device

    def with_kernels(self, kernels: Mapping[str, str]) -> Self:
        """A copy for another model, so that checking one model's kernels does not change those of the other."""
        device = copy(self)
        device.kernels = dict(kernels)
        return device

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the current device for the length of a job."""
        with torch.accelerator.device_index(self.torch.index):
            yield

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.torch)

    def record_event(self) -> torch.Event:
        event = torch.Event(self.torch, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.torch))
        return event

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias` by the device's fastest route. It need not record gradients."""
        return functional.linear(x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """`total + x @ weight.T`, rounded once. All three are matrices, and it may write into `total`."""
        return total.addmm_(x, weight.T)

    def prepared_for_few_rows(self, weight: Tensor) -> Tensor:
        """A weight as `linear` reads it fastest when decoding. Nothing else may be done with the result."""
        return weight

    def rounded_rows(self, rows: int) -> int:
        unit = max(1, 2 ** (rows.bit_length() - 1) // self.row_sizes)
        return -(-rows // unit) * unit

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs `step` once. Gives its result, and a function that repeats its kernels on the same memory."""
        raise NotImplementedError(self.lacks(Capability.GRAPHS))

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        """Scaled dot-product attention, for shapes that change from call to call."""
        return functional.scaled_dot_product_attention(query, key, value, mask, **options)

    def why_no_bf16(self) -> str | None:
        return self._why_no_autocast(torch.bfloat16)

    def why_no_native_bf16(self) -> str | None:
        if not self._ask(lambda: self.module.is_bf16_supported()):
            return "the plug-in does not report native bf16"
        return None

    def why_no_fp16(self) -> str | None:
        """fp16 needs loss scaling, which finds too large a scale by the infinities that it causes."""
        if reason := self._why_no_autocast(torch.float16):
            return reason
        if torch.full((8,), 12.0, dtype=torch.float16, device=self.torch).exp().isfinite().any():
            return "an overflow saturates instead of giving infinity, so loss scaling cannot work"
        return None

    def why_no_native_fp16(self) -> str | None:
        return None

    def why_no_float64(self) -> str | None:
        try:
            doubled = torch.ones(1, device=self.torch).double() * 2
        except (RuntimeError, TypeError) as error:
            return first_line(error)
        return None if doubled.dtype == torch.float64 else "a tensor converted to float64 stays float32"

    def why_no_sdpa(self) -> str | None:
        return None

    def why_no_causal_flag(self) -> str | None:
        return None

    def why_no_fused_attention(self) -> str | None:
        """Measured, since the kernel that SDPA takes depends on the card, the build and the mask."""
        heads, tokens, largest = 2, 128, 0

        def note(tensor: Tensor) -> Tensor:
            nonlocal largest
            largest = max(largest, tensor.untyped_storage().nbytes() // tensor.element_size())
            return tensor.detach()  # An output that held itself would never be freed.

        states = torch.zeros(1, heads, tokens, 64, dtype=self.attention_dtype, device=self.torch, requires_grad=True)
        mask = states.new_ones(1, 1, tokens, tokens, dtype=torch.bool if self.needs_boolean_mask else None)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.sdpa(states, states, states, mask)
        return "its SDPA keeps every score, which is quadratic in the length" if largest >= heads * tokens**2 else None

    def why_no_compiler(self) -> str | None:
        return self.why_no_triton()

    def why_no_triton(self) -> str | None:
        if not self.runs_triton:
            return "no kernel compiler is known for this kind of device"
        return None if find_spec("triton") else "Triton is not installed"

    def why_no_varlen(self) -> str | None:
        return "torch has no variable-length attention for this kind of device"

    def why_no_flex_attention(self) -> str | None:
        return self.why_no_triton()

    def why_no_native_kernels(self) -> str | None:
        return "the native kernels are for CPUs"

    def why_no_native_fp32_kernels(self) -> str | None:
        return self.why_no_native_kernels()

    def best_known_kernels(self, precision: str) -> tuple[str, ...]:
        """By name, best first: those that are expected to beat the references on this kind of device."""
        return ()

    def why_no_graphs(self) -> str | None:
        return "graphs are not captured on this kind of device"

    def why_no_fused_adamw(self) -> str | None:
        return "it is not known to be sound on this kind of device"

    def why_no_bitsandbytes(self) -> str | None:
        if not self.has_bitsandbytes_kernels:
            return "it is not known to have kernels for this kind of device"
        return None if find_spec("bitsandbytes") else "it is not installed: pip install 'tunefork[bitsandbytes]'"

    def why_no_event_timing(self) -> str | None:
        return None if self._ask(self.record_event) else "the backend cannot record events"

    def why_no_collectives(self) -> str | None:
        if not torch.distributed.is_available():
            return "this build of torch has no torch.distributed"
        known = torch.distributed.Backend.default_device_backend_map
        return None if self.type in known else "the backend registers no collectives"

    def why_no_fsdp(self) -> str | None:
        return self.lacks(Capability.COLLECTIVES) or self.why_no_event_timing()

    def why_no_free_memory(self) -> str | None:
        return "the backend does not report it" if self.free_memory() is None else None

    def why_no_peak_memory(self) -> str | None:
        return "the backend does not report it" if self.peak_memory() is None else None

    def published_flops(self) -> float | None:
        """The maker's figure for half precision. Never a guess: a wrong one would misstate utilisation."""
        known = [part for part in self.published_tflops if re.search(rf"\b{part}(?![0-9])", self.name)]
        return self.published_tflops[max(known, key=len)] * 1e12 if known else None

    def measured_flops(self, dtype: torch.dtype) -> float:
        """The best rate of square products, which grow until one takes long enough to time, or memory is short."""
        best, free = 0.0, self.free_memory()
        for size in (256, 512, 1024, 2048, 4096):
            square = torch.randn(size, size, generator=torch.Generator()).to(self.torch, dtype)
            seconds = min(self._time_product(square) for _ in range(3))
            best = max(best, 2 * size**3 / seconds)
            # The next size holds this matrix, and two of four times its bytes.
            if seconds > 1e-2 or (free is not None and 12 * square.nbytes > free):
                break
        return best

    def total_memory(self) -> int | None:
        return self._ask(
            lambda: self.module.get_device_properties(self.torch.index).total_memory,
            lambda: torch.accelerator.get_memory_info(self.torch)[1],
        )

    def free_memory(self) -> int | None:
        """Bytes that this process could still allocate, those idle in its cache included."""
        self.empty_cache()
        return self._ask(
            lambda: self.module.mem_get_info(self.torch.index)[0],
            lambda: torch.accelerator.get_memory_info(self.torch)[0],
        )

    def peak_memory(self) -> int | None:
        return self._ask(
            lambda: self.module.max_memory_allocated(self.torch.index),
            lambda: torch.accelerator.max_memory_allocated(self.torch),
        )

    def empty_cache(self) -> None:
        self._ask(lambda: self.module.empty_cache(), torch.accelerator.empty_cache)

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Some backends raise a plain RuntimeError, so the message counts as well as the type."""
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY)

    def _time_product(self, square: Tensor) -> float:
        self.synchronize()
        start = perf_counter()
        self.linear(square, square)
        self.synchronize()
        return perf_counter() - start

    def _why_no_autocast(self, dtype: torch.dtype) -> str | None:
        # Given a dtype that it lacks, autocast may only warn and turn itself off: the product's dtype tells.
        try:
            square = torch.ones(8, 8, device=self.torch)
            with torch.autocast(self.type, dtype):
                product = square @ square
        except (RuntimeError, TypeError, AssertionError) as error:
            if self.is_out_of_memory(error):
                raise
            return f"a matrix product fails in it ({first_line(error)})"
        return None if product.dtype == dtype else "autocast does not apply it"

    @staticmethod
    def _ask(*queries: Callable[[], Any]) -> Any:
        """The answer to the first query that this backend implements. The vendor's own goes before torch's."""
        for query in queries:
            try:
                return query()
            except (AttributeError, RuntimeError, ValueError):
                continue
        return None
