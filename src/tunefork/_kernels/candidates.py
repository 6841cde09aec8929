"""Each hot operator's kernels: first the reference, then the candidates. A device holds the ones that are in use."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pkgutil import resolve_name
from typing import Any

from tunefork._core.errors import first_line
from tunefork._devices import Capability, Device
from tunefork._kernels.native.library import library


class Operator(StrEnum):
    ATTENTION = "attention"
    NORM = "norm"
    ROTARY = "rotary"
    GATE = "gate"
    HEAD = "head"
    PRODUCT = "product"
    EXPERTS = "experts"
    NF4 = "nf4"


@dataclass(frozen=True)
class Candidate:
    name: str
    # As "module:name". It is imported only when used, since it may need a library that is not here.
    target: str
    needs: Capability | None = None
    # It is built at its first call in each process, which takes seconds even from the compiler's cache.
    compiles: bool = False
    precisions: tuple[str, ...] = ("fp32", "fp16", "bf16")
    # It is native code from outside torch, and so is the reference only once a probe has passed in a child process.
    needs_proof: bool = False
    # Where fp32 asks less of the device.
    needs_in_fp32: Capability | None = None

    def why_not_built(self) -> str | None:
        """Builds a native kernel, unless the cache has it."""
        if self.needs is not Capability.NATIVE_KERNELS:
            return None
        try:
            library()
        except RuntimeError as error:
            return first_line(error)
        return None

    def why_not(self, device: Device, precision: str) -> str | None:
        if precision not in self.precisions:
            return f"it has no {precision} kernel"
        needs = (precision == "fp32" and self.needs_in_fp32) or self.needs
        return device.lacks(needs) if needs else None


def _native(target: str, needs_in_fp32: Capability | None = Capability.NATIVE_FP32_KERNELS) -> Candidate:
    target, precisions = f"tunefork._kernels.native.{target}", ("fp32", "bf16")
    return Candidate("native", target, Capability.NATIVE_KERNELS, precisions=precisions, needs_in_fp32=needs_in_fp32)


def _pointwise(module: str, name: str) -> list[Candidate]:
    return [
        Candidate("eager", f"tunefork._kernels.{module}:{name}"),
        Candidate("compiled", f"tunefork._kernels.compiled:{name}", Capability.COMPILER, compiles=True),
        _native(f"pointwise:{name}"),
    ]


_ATTENTION = "tunefork._kernels.attention"
CANDIDATES = {
    Operator.ATTENTION: [
        Candidate("sdpa", f"{_ATTENTION}.sdpa:SdpaAttention", Capability.FUSED_ATTENTION),
        Candidate("tiles", f"{_ATTENTION}.tiles:TiledAttention"),
        Candidate("varlen", f"{_ATTENTION}.varlen:VarlenAttention", Capability.VARLEN, precisions=("fp16", "bf16")),
        Candidate("triton", f"{_ATTENTION}.triton_forest:TritonAttention", Capability.TRITON, compiles=True),
        Candidate("flex", f"{_ATTENTION}.flex:FlexAttention", Capability.FLEX_ATTENTION, compiles=True),
        _native("attention:NativeAttention"),
    ],
    Operator.NORM: _pointwise("pointwise", "NORM"),
    Operator.ROTARY: _pointwise("pointwise", "rotate"),
    Operator.GATE: _pointwise("pointwise", "GATE"),
    Operator.HEAD: _pointwise("softmax", "SOFTMAX"),
    Operator.PRODUCT: [Candidate("torch", "tunefork._kernels.product:product"), _native("product:product")],
    Operator.EXPERTS: [
        Candidate("grouped", "tunefork._kernels.experts:grouped_product"),
        Candidate("loop", "tunefork._kernels.experts:product_by_expert"),
    ],
    Operator.NF4: [
        Candidate("bitsandbytes", "tunefork._kernels.nf4:BITSANDBYTES", Capability.BITSANDBYTES, needs_proof=True),
        Candidate("portable", "tunefork._kernels.nf4:PORTABLE"),
        Candidate("triton", "tunefork._kernels.nf4_triton:KERNEL", Capability.TRITON, compiles=True),
        _native("nf4:KERNEL", needs_in_fp32=None),
    ],
}


def paged_candidate(device: Device, precision: str) -> Candidate | None:
    """The device's kernel for decoding over the paged KV cache, where it has one beside the reference."""
    own = [_native("paged:NativePagedAttention")]
    if device.runs_triton:
        # It has no backward pass, so it also fits the cards on which the forest's Triton kernel is not offered.
        own.append(Candidate("triton", f"{_ATTENTION}.triton_paged:TritonPagedAttention", Capability.COMPILER))
    return next((each for each in own if not each.why_not(device, precision)), None)


def candidate_named(operator: Operator, name: str) -> Candidate:
    return next(each for each in CANDIDATES[operator] if each.name == name)


def reference_of(operator: Operator, device: Device) -> Candidate:
    """What runs until another kernel is chosen. Where SDPA would keep every score, that is the tiles."""
    trusted = (each for each in CANDIDATES[operator] if not each.needs_proof or each.needs in device.proven)
    return next(each for each in trusted if not (each.needs and device.lacks(each.needs)))


def best_known(operator: Operator, device: Device, precision: str) -> list[Candidate]:
    """The candidates to start from, best first."""
    own = {each.name: each for each in CANDIDATES[operator] if not each.why_not(device, precision)}
    return [own[name] for name in device.best_known_kernels(precision) if name in own]


def kernel(operator: Operator, device: Device) -> Any:
    return _load(device.kernels.get(operator) or reference_of(operator, device).target)


_load = cache(resolve_name)


@dataclass(frozen=True)
class Widths:
    """The sizes on which a kernel's choice, and so its faults, can depend."""

    hidden: int = 64
    intermediate: int = 176
    heads: int = 4
    key_heads: int = 2
    head_size: int = 64
    vocabulary: int = 384
    # Value heads of another size than the keys', as in latent attention.
    has_narrow_values: bool = False
    # Of a mixture of experts: their number, those that a token meets, and the inner width of each.
    experts: int = 0
    experts_per_token: int = 0
    expert_intermediate: int = 0
