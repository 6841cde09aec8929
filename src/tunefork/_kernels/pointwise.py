"""RMSNorm, the gated activations and the rotary embedding (RoPE), each with its derivative.

These are the reference kernels, written for few passes over memory. `compiled.py` has the same as plain formulas.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Kernel(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def _norm(x: Tensor, weight: Tensor, epsilon: float, in_fp32: bool, dtype: torch.dtype) -> Tensor:
    """From (rows, size) to the same in `dtype`.

    Llama rounds to the dtype of `x` before it multiplies by the weight. With `in_fp32`, that comes after.
    """
    unit = x * _inverse_rms(x, epsilon)
    if not in_fp32:
        unit = unit.to(x.dtype)
    return (unit.mul_(weight) if unit.dtype in (weight.dtype, torch.float32) else unit * weight).to(dtype)


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float, trains: bool) -> tuple[Tensor, Any]:
    """The gradients of `x` and, if it `trains`, of `weight`."""
    inverse = _inverse_rms(x, epsilon)
    unit = x * inverse
    weight_grad = (grad * unit).sum(0) if trains else None
    unit_grad = grad.float() * weight
    along_unit = (unit_grad * unit).mean(-1, keepdim=True)
    return unit_grad.addcmul_(unit, along_unit, value=-1).mul_(inverse), weight_grad


NORM = Kernel(_norm, _norm_backward)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Kernel, x: Tensor, weight: Tensor, epsilon: float, *rounding: Any) -> Tensor:
        ctx.norm, ctx.epsilon = norm, epsilon
        ctx.save_for_backward(x, weight)
        return norm.forward(x, weight, epsilon, *rounding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.norm.backward(grad, *ctx.saved_tensors, ctx.epsilon, ctx.needs_input_grad[2])
        return None, *grads, None, None, None


class Activation(StrEnum):
    """Of an MLP's gate: SwiGLU's, or GeGLU's."""

    SILU = "silu"
    GELU_TANH = "gelu_tanh"


def activate(gate: Tensor, activation: Activation) -> Tensor:
    return functional.silu(gate) if activation is Activation.SILU else functional.gelu(gate, approximate="tanh")


def activation_backward(grad: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    if activation is Activation.SILU:
        return torch.ops.aten.silu_backward(grad, gate)
    return torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")


def _gate(up: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    return activate(gate, activation).mul_(up)


def _gate_backward(grad: Tensor, up: Tensor, gate: Tensor, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `up` and `gate`, and the forward result again. It may write into `grad`."""
    gate_grad = activation_backward(grad * up, gate, activation)
    activated = activate(gate, activation)
    return grad.mul_(activated), gate_grad, activated.mul_(up)


GATE = Kernel(_gate, _gate_backward)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE without the copies that `rotate_half` makes.

    `query` and `key` are (tokens, their heads, size). `cos` and `sin` are (tokens, 1, size), with the first half of
    `sin` negated.
    """
    return _rotated(query, cos, sin), _rotated(key, cos, sin)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated = x * cos
    for half, other_half, factor in zip(rotated.chunk(2, -1), x.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True):
        half.addcmul_(other_half, factor)
    return rotated.to(x.dtype)


class Angles(NamedTuple):
    """What `rotate` takes, and the `sin` that rotates back."""

    cos: Tensor
    sin: Tensor
    sin_back: Tensor

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor) -> "Angles":
        """From transformers' (1, tokens, size)."""
        first, second = sin[0, :, None].chunk(2, dim=-1)
        signed = torch.cat([-first, second], dim=-1)
        return cls(cos[0, :, None], signed, -signed)


class Rotary(torch.autograd.Function):
    """The gradient is rotated back by the same angles."""

    @staticmethod
    def forward(ctx: Any, rotate: Callable[..., Any], angles: Angles, query: Tensor, key: Tensor) -> Any:
        ctx.rotate = rotate
        # Each tile of tokens has angles of its own, which recomputation drops only if they are saved like this.
        ctx.save_for_backward(angles.cos, angles.sin_back)
        return rotate(query, key, angles.cos, angles.sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rotate(*grads, *ctx.saved_tensors)
