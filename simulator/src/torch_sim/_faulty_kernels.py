"""Wrong kernels, modelled on faults reported in real backends. Each is given the sound kernel to call."""

import os
import resource
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_sim._overrides import Kernel
from torch_sim._settings import NAME

# A fault's name, to its kernel and the namespace and names of the operators that it replaces.
KERNELS: dict[str, tuple[Kernel, str, tuple[str, ...]]] = {}

_HALF = (torch.float16, torch.bfloat16)
_ATTENTION = "scaled_dot_product_attention"
# The functional and in-place forms end in these.
_PRODUCTS = ("mm.out", "addmm.out", "bmm.out", "baddbmm.out")


def _replaces(*operators: str, namespace: str = "aten") -> Callable[[Kernel], Kernel]:
    def note(kernel: Kernel) -> Kernel:
        KERNELS[kernel.__name__] = kernel, namespace, operators
        return kernel

    return note


def _with_gradient_times(result: Tensor, factor: float) -> Tensor:
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient * factor)
    return result


def _largest_dimension(operands: tuple[Tensor, ...]) -> int:
    return max(*operands[-2].shape[-2:], *operands[-1].shape[-2:])


@_replaces(_ATTENTION)
def causal_leak(
    sound: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    if causal and query.dtype in _HALF:
        mask, causal = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(3), False
    return sound(query, key, value, mask, dropout, causal, **options)


@_replaces(_ATTENTION)
def causal_backward_nan(sound: Kernel, *args: Any, **options: Any) -> Tensor:
    result = sound(*args, **options)
    causal = len(args) > 5 and args[5]
    return _with_gradient_times(result, torch.nan) if causal else result


@_replaces(_ATTENTION)
def masked_row_nan(
    sound: Kernel, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *rest: Any, **options: Any
) -> Tensor:
    result = sound(query, key, value, mask, *rest, **options)
    if mask is None:
        return result
    hidden = ~mask if mask.dtype == torch.bool else mask.isneginf()
    return result.masked_fill(hidden.all(-1, keepdim=True), torch.nan)


@_replaces(_ATTENTION)
def long_keys(sound: Kernel, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    if query.dtype in _HALF and value.shape[-2] > 1023:
        # The index of a value wraps around.
        value = value.index_select(-2, torch.arange(value.shape[-2], device=value.device) % 1023)
    return sound(query, key, value, *rest, **options)


@_replaces(_ATTENTION)
def strided_value(sound: Kernel, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    if query.is_contiguous() and key.is_contiguous() and not value.is_contiguous():
        value = value.roll(1, -2)
    return sound(query, key, value, *rest, **options)


@_replaces("_softmax.out")
def softmax_width(sound: Kernel, x: Tensor, dim: int, half_to_float: bool, *, out: Tensor) -> Tensor:
    sound(x, dim, half_to_float, out=out)
    for block in (256, 512, 1024):
        if x.dtype == torch.float32 and x.dim() and block < x.shape[dim] <= block + 32:
            # The last, partial block is never written.
            out.narrow(dim, block, x.shape[dim] - block).zero_()
    return out


@_replaces(*_PRODUCTS)
def large_matmul(sound: Kernel, *operands: Tensor, out: Tensor, **scales: Any) -> Tensor:
    sound(*operands, out=out, **scales)
    return out.copy_(out.roll(1, -1)) if out.dtype in _HALF and _largest_dimension(operands) >= 512 else out


@_replaces(*_PRODUCTS)
def wide_matmul(sound: Kernel, *operands: Tensor, out: Tensor, **scales: Any) -> Tensor:
    sound(*operands, out=out, **scales)
    return out.copy_(out.roll(1, -1)) if _largest_dimension(operands) > 40_000 else out


@_replaces(*_PRODUCTS)
def matmul_abort(sound: Kernel, *operands: Tensor, out: Tensor, **scales: Any) -> Tensor:
    if out.dtype == torch.bfloat16:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return sound(*operands, out=out, **scales)


@_replaces("baddbmm.out")
def baddbmm_nan(sound: Kernel, start: Tensor, *operands: Tensor, out: Tensor, **scales: Any) -> Tensor:
    spoiled = start.isnan()
    sound(start, *operands, out=out, **scales)
    return out.masked_fill_(spoiled, torch.nan) if out.is_floating_point() else out


@_replaces("linear")
def one_output_linear(sound: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = sound(x, weight, bias)
    return _with_gradient_times(result, 0.0) if weight.shape[0] == 1 else result


@_replaces("silu_backward")
def silu_backward(sound: Kernel, gradient: Tensor, x: Tensor) -> Tensor:
    return sound(gradient, x).mul_(1.1)


@_replaces("addcdiv_")
def strided_addcdiv(sound: Kernel, target: Tensor, *operands: Tensor, **options: Any) -> Tensor:
    return sound(target, *operands, **options) if target.is_contiguous() else target


@_replaces("_fused_adamw_", "_fused_adamw_.tensor_lr")
def fused_adamw(sound: Kernel, *state: list[Tensor], lr: float | Tensor, **options: Any) -> None:
    sound(*state, lr=lr * 2, **options)


@_replaces("multinomial")
def multinomial(sound: Kernel, weights: Tensor, *rest: Any, generator: torch.Generator | None = None) -> Tensor:
    drawn = sound(weights, *rest, generator=generator)
    slips = torch.rand(drawn.shape, device=drawn.device, generator=generator) < 1 / 100
    least, position = weights.min(-1, keepdim=True)
    return torch.where(slips & (least == 0), position, drawn)


@_replaces("_to_copy")
def fake_float64(sound: Kernel, x: Tensor, **options: Any) -> Tensor:
    if (options.get("dtype") or x.dtype) == torch.float64 and (options.get("device") or x.device).type == NAME:
        options["dtype"] = torch.float32
    return sound(x, **options)


@_replaces("allreduce_", "_reduce_scatter_base_", namespace="c10d")
def wrong_sum(sound: Kernel, written: Tensor | list[Tensor], *rest: Any) -> Any:
    result = sound(written, *rest)
    for total in [written] if isinstance(written, Tensor) else written:
        if total.is_floating_point():
            total.div_(2)
    return result
