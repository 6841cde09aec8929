"""RMSNorm, the SwiGLU product and the rotary embedding, each with its derivative."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def normalise(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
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
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse = inverse_rms(x, epsilon)
        ctx.save_for_backward(x, inverse, weight)
        return normalise(x, inverse, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *normalise_backward(grad, *ctx.saved_tensors), None


def swiglu(x: Tensor, gate: Tensor) -> Tensor:
    return functional.silu(gate).mul_(x)


class Rotary(torch.autograd.Function):
    """Turns (tokens, heads, size) by the angles of (tokens, 1, size), without the copies that `rotate_half` makes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rotate(grad, cos, sin, direction=-1), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """`sin` is that of one half, since both halves turn by the same angles."""
    turned = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, dim=-1), turned.chunk(2, dim=-1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned
