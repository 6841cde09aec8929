"""Each hot operator's kernels: first the reference, then the candidates. A device holds the ones that are in use."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pkgutil import resolve_name
from typing import Any

from tunefork._devices import Capability, Device


class Operator(StrEnum):
    ATTENTION = "attention"
    NORM = "norm"
    ROTARY = "rotary"
    GATE = "gate"
    HEAD = "head"
    EXPERTS = "experts"


@dataclass(frozen=True)
class Candidate:
    name: str
    # As "module:name". It is imported only when used, since it may need a library that is not here.
    target: str
    needs: Capability | None = None
    # It is built at its first call in each process, which takes seconds even from the compiler's cache.
    compiles: bool = False
    needs_half_precision: bool = False

    def why_not(self, device: Device, precision: str) -> str | None:
        if self.needs_half_precision and precision == "fp32":
            return "it has no fp32 kernel"
        return device.lacks(self.needs) if self.needs else None


def _eager_and_compiled(module: str, name: str) -> list[Candidate]:
    return [
        Candidate("eager", f"tunefork._kernels.{module}:{name}"),
        Candidate("compiled", f"tunefork._kernels.compiled:{name}", Capability.COMPILER, compiles=True),
    ]


_ATTENTION = "tunefork._kernels.attention"
CANDIDATES = {
    Operator.ATTENTION: [
        Candidate("sdpa", f"{_ATTENTION}.sdpa:SdpaAttention", Capability.FUSED_ATTENTION),
        Candidate("tiles", f"{_ATTENTION}.tiles:TiledAttention"),
        Candidate("varlen", f"{_ATTENTION}.varlen:VarlenAttention", Capability.VARLEN, needs_half_precision=True),
        Candidate("triton", f"{_ATTENTION}.triton_forest:TritonAttention", Capability.TRITON, compiles=True),
        Candidate("flex", f"{_ATTENTION}.flex:FlexAttention", Capability.FLEX_ATTENTION, compiles=True),
    ],
    Operator.NORM: _eager_and_compiled("pointwise", "NORM"),
    Operator.ROTARY: _eager_and_compiled("pointwise", "rotate"),
    Operator.GATE: _eager_and_compiled("pointwise", "GATE"),
    Operator.HEAD: _eager_and_compiled("softmax", "SOFTMAX"),
    Operator.EXPERTS: [
        Candidate("grouped", "tunefork._kernels.experts:grouped_product"),
        Candidate("loop", "tunefork._kernels.experts:product_by_expert"),
    ],
}


def candidate_named(operator: Operator, name: str) -> Candidate:
    return next(each for each in CANDIDATES[operator] if each.name == name)


def reference_of(operator: Operator, device: Device) -> Candidate:
    """What runs until another kernel is chosen. Where SDPA would keep every score, that is the tiles."""
    return next(each for each in CANDIDATES[operator] if not (each.needs and device.lacks(each.needs)))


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
