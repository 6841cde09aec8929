"""Calling `pointwise.cpp`. The functions take what those in `_kernels/pointwise.py` and `softmax.py` take."""

import math
from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from tunefork._kernels import pointwise, softmax
from tunefork._kernels.native.library import library
from tunefork._kernels.pointwise import Activation, Kernel
from tunefork._kernels.softmax import Scaling

# The linear and the cubic term in the activation's sigmoid.
_TERMS = {
    Activation.SILU: (c_double(1), c_double(0)),
    Activation.GELU_TANH: (c_double(math.sqrt(8 / math.pi)), c_double(0.044715 * math.sqrt(8 / math.pi))),
}


class _Matrix(Structure):
    _fields_ = (("start", c_void_p), *((name, c_int64) for name in ("rows", "size", "step", "is_bf16")))


def _call(name: str, *arguments: Tensor | c_double | c_void_p) -> None:
    """Each tensor must come from `_rows` or `_empty`."""
    passed = (
        _Matrix(each.data_ptr(), *each.shape, each.stride(0), each.dtype == torch.bfloat16)
        if isinstance(each, Tensor)
        else each
        for each in arguments
    )
    getattr(library(), name)(c_int64(torch.get_num_threads()), *passed)


def _rows(x: Tensor) -> Tensor:
    """As a matrix that the kernels can read."""
    x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    x = x if x.dtype in (torch.bfloat16, torch.float32) else x.float()
    return x if x.stride(1) == 1 else x.contiguous()


def _empty(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(like.shape, dtype=dtype)


def _norm(x: Tensor, weight: Tensor, epsilon: float, in_fp32: bool, dtype: torch.dtype) -> Tensor:
    output = _empty(x, dtype)
    _call("norm_forward", _rows(x), _rows(weight), _rows(output), c_double(epsilon))
    return output


def _norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor, epsilon: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    if trains:  # The weight's gradient is a sum over the rows, which the threads share out.
        return pointwise.NORM.backward(grad, x, weight, epsilon, trains)
    x_grad = _empty(x)
    _call("norm_backward", _rows(grad), _rows(x), _rows(weight), _rows(x_grad), c_double(epsilon))
    return x_grad, None


def _gate(up: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    output = _empty(up)
    _call("gate_forward", _rows(up), _rows(gate), _rows(output), *_TERMS[activation])
    return output


def _gate_backward(grad: Tensor, up: Tensor, gate: Tensor, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    grad, gate_grad, output = grad.contiguous(), _empty(gate), _empty(up)
    _call("gate_backward", *map(_rows, (grad, up, gate, gate_grad, output)), *_TERMS[activation])
    return grad, gate_grad, output


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    outputs, angles = (_empty(query), _empty(key)), [_rows(each.expand(len(query), 1, -1)) for each in (cos, sin)]
    for x, output in zip((query, key), outputs, strict=True):
        _call("rotate", _rows(x.flatten(1)), *angles, output.flatten(1))
    return outputs


def _softmax(raw: Tensor, targets: Tensor, scaling: Scaling, factors: Tensor | None) -> Tensor:
    targets, logprobs = targets.long().contiguous(), raw.new_empty(len(raw), dtype=torch.float32)
    if len(targets) and not 0 <= targets.min() <= targets.max() < raw.shape[1]:
        raise IndexError("a target lies outside the vocabulary")
    pointers = (c_void_p(None if each is None else each.data_ptr()) for each in (targets, logprobs, factors))
    _call("softmax", raw, *pointers, c_double(scaling.scale / scaling.temperature))
    return logprobs


def _logprobs(raw: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
    if scaling.cap:
        return softmax.SOFTMAX.forward(raw, targets, scaling)
    return _softmax(_rows(raw), targets, scaling, None)


def _with_logit_grad(raw: Tensor, targets: Tensor, scaling: Scaling, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    if scaling.cap:
        return softmax.SOFTMAX.backward(raw, targets, scaling, factors)
    raw = _rows(raw)
    factors = raw.new_ones(len(raw), dtype=torch.float32) if factors is None else factors.float().contiguous()
    return _softmax(raw, targets, scaling, factors), raw


NORM = Kernel(_norm, _norm_backward)
GATE = Kernel(_gate, _gate_backward)
SOFTMAX = Kernel(_logprobs, _with_logit_grad)
