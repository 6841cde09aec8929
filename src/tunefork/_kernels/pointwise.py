"""RMSNorm, the gated activations and the rotary embedding (RoPE), each with its derivative."""

from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    """From (..., size) to (..., 1), in fp32."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def normalise(x: Tensor, inverse: Tensor, weight: Tensor, in_fp32: bool) -> Tensor:
    """Llama rounds to the dtype of `x` before it multiplies by the weight. With `in_fp32`, that comes after."""
    if in_fp32:
        return (x * inverse).mul_(weight).to(x.dtype)
    unit = (x * inverse).to(x.dtype)
    return unit.mul_(weight) if unit.dtype == weight.dtype else unit * weight


def normalise_backward(grad: Tensor, x: Tensor, inverse: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and, if it trains, of `weight`."""
    unit = x * inverse
    weight_grad = (grad * unit).flatten(0, -2).sum(0) if weight.requires_grad else None
    unit_grad = grad.float() * weight
    along_unit = (unit_grad * unit).mean(-1, keepdim=True)
    return unit_grad.addcmul_(unit, along_unit, value=-1).mul_(inverse), weight_grad


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, in_fp32: bool) -> Tensor:
        inverse = inverse_rms(x, epsilon)
        ctx.save_for_backward(x, inverse, weight)
        return normalise(x, inverse, weight, in_fp32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *normalise_backward(grad, *ctx.saved_tensors), None, None


class Activation(StrEnum):
    """Of an MLP's gate: SwiGLU's, or GeGLU's."""

    SILU = "silu"
    GELU_TANH = "gelu_tanh"

    def forward(self, gate: Tensor) -> Tensor:
        return functional.silu(gate) if self is Activation.SILU else functional.gelu(gate, approximate="tanh")

    def backward(self, grad: Tensor, gate: Tensor) -> Tensor:
        if self is Activation.SILU:
            return torch.ops.aten.silu_backward(grad, gate)
        return torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")


class Rotary(torch.autograd.Function):
    """RoPE without the copies that `rotate_half` makes. The gradient is rotated back by the same angles."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return apply_rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return apply_rope(grad, cos, sin, direction=-1), None, None


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """`x` is (tokens, heads, size) and `cos` (tokens, 1, size). `sin` has half that size: both halves share it."""
    rotated = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, dim=-1), rotated.chunk(2, dim=-1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return rotated
