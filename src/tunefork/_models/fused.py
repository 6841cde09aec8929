"""Common layers as single autograd functions, which make fewer passes over memory and keep less of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tunefork._devices import Device


def fused_forwards(model: nn.Module, device: Device, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Tensor]]:
    """A replacement `forward` for each module that has one."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in model.modules():
        if _is_projection(module):
            forwards[module] = partial(_project, module, device, dtype)
        elif _has_code_of(LlamaRMSNorm, module):
            forwards[module] = partial(_normalise, module)
        elif _is_swiglu(module):
            forwards[module] = partial(_swiglu, module, device, dtype)
    return forwards


def _is_projection(module: Any) -> bool:
    if type(module) is lora.Linear:
        is_plain_lora = len(module.lora_A) == 1 and not module.lora_variant and not any(module.lora_bias.values())
        return is_plain_lora and type(module.base_layer) is nn.Linear
    return type(module) is nn.Linear


def _is_swiglu(module: Any) -> bool:
    return (
        _has_code_of(LlamaMLP, module)
        and isinstance(module.act_fn, nn.SiLU | SiLUActivation)
        and _is_projection(module.down_proj)
    )


def _has_code_of(known: Any, module: nn.Module) -> bool:
    # Families copy Llama's layers under their own names. A look-alike might clamp, which a short check can miss.
    ours, theirs = known.forward.__code__, getattr(type(module).forward, "__code__", None)
    return all(getattr(ours, part) == getattr(theirs, part, None) for part in ("co_code", "co_names", "co_consts"))


def _project(layer: Any, device: Device, dtype: torch.dtype, x: Tensor, gate: Tensor | None = None) -> Tensor:
    down = up = None
    scale = 0.0
    if isinstance(layer, lora.Linear):
        if not layer.disable_adapters and not layer.merged:
            (name,) = layer.lora_A
            down, up, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
        layer = layer.base_layer
    tensors = (None if part is None else part.to(dtype) for part in (x, gate, layer.weight, layer.bias, down, up))
    return _Projection.apply(*tensors, scale, device)


def _swiglu(mlp: Any, device: Device, dtype: torch.dtype, x: Tensor) -> Tensor:
    return _project(mlp.down_proj, device, dtype, mlp.up_proj(x), gate=mlp.gate_proj(x))


def _normalise(norm: Any, x: Tensor) -> Tensor:
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Projection(torch.autograd.Function):
    """A linear layer, with LoRA if `down` and `up` are given. With a `gate`, its input is `silu(gate) * x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scale: float,
        device: Device,
    ) -> Tensor:
        inputs = x if gate is None else functional.silu(gate).mul_(x)
        narrow = None
        if down is None or up is None:
            output = device.linear(inputs, weight, bias)
        else:
            narrow = functional.linear(inputs, down).mul_(scale)
            # In this order the sum is rounded once. Added to a half-precision product that is already rounded,
            # a young adapter's small update would be lost.
            output = device.add_linear(functional.linear(narrow, up), inputs, weight)
            if bias is not None:
                output += bias
        # The gated input is not kept: it is cheap to compute again, and the widest tensor of the layer.
        needs_input = gate is not None or down is not None or ctx.needs_input_grad[2]
        ctx.save_for_backward(x if needs_input else None, gate, weight, down, up, narrow)
        ctx.scale, ctx.device = scale, device
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight, down, up, narrow = ctx.saved_tensors
        wants_x, wants_gate, wants_weight, wants_bias = ctx.needs_input_grad[:4]
        x_grad = gate_grad = down_grad = up_grad = None
        if gate is not None:
            opened = functional.silu(gate)
        inputs = x if gate is None else opened * x
        rows = _rows(grad)
        if down is not None:
            narrow_grad = (grad @ up).mul_(ctx.scale)
            down_grad, up_grad = _rows(narrow_grad).T @ _rows(inputs), rows.T @ _rows(narrow)
        if (wants_x or wants_gate) and down is not None:
            x_grad = ctx.device.add_linear(narrow_grad @ down, grad, weight.T)
        elif wants_x or wants_gate:
            x_grad = ctx.device.linear(grad, weight.T)
        weight_grad = ctx.device.linear(rows.T, _rows(inputs).T) if wants_weight else None
        if gate is not None and x_grad is not None:
            gate_grad = torch.ops.aten.silu_backward(x_grad * x, gate)
            x_grad *= opened
        return x_grad, gate_grad, weight_grad, rows.sum(0) if wants_bias else None, down_grad, up_grad, None, None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.float()
        inverse_rms = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return weight * (wide * inverse_rms).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        unit = x * inverse_rms
        weight_grad = _rows(grad * unit).sum(0) if ctx.needs_input_grad[1] else None
        unit_grad = grad.float() * weight
        along_unit = (unit_grad * unit).mean(-1, keepdim=True)
        return unit_grad.addcmul_(unit, along_unit, value=-1).mul_(inverse_rms), weight_grad, None
