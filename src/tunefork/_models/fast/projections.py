"""Linear layers that read the same input, with their LoRA and the norm or gate before them, as one function.

Each layer gives `inputs @ W.T + scale * (inputs @ A.T) @ B.T`, where `inputs` is (tokens, in), W is (out, in), A is
(rank, in) and B is (out, rank). The layers' A matrices are stacked, so one product gives `low_rank` for them all:
(tokens, the sum of their ranks).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import functional

from tunefork._devices import Device
from tunefork._kernels.pointwise import Activation, RmsNorm, inverse_rms, normalise, normalise_backward
from tunefork._models.quantization.modules import Nf4Linear

# Autograd takes a flat list, so `parts` has these four tensors for each layer in turn. A quantised weight is None
# there, so that nothing keeps it.
_WEIGHT, _BIAS, _LORA_A, _LORA_B = range(4)
_PARTS = 4


class NormKind(Enum):
    LLAMA = auto()
    # It multiplies by its weight in fp32, and rounds afterwards.
    FP32 = auto()
    # The same, with one plus its weight.
    GEMMA = auto()


@dataclass(frozen=True)
class Norm:
    """An RMSNorm module."""

    module: Any
    kind: NormKind
    epsilon: float

    @property
    def weight(self) -> Tensor:
        return 1 + self.module.weight.float() if self.kind is NormKind.GEMMA else self.module.weight

    @property
    def in_fp32(self) -> bool:
        return self.kind is not NormKind.LLAMA

    def __call__(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return normalise(x, inverse_rms(x, self.epsilon), self.weight, self.in_fp32)
        return RmsNorm.apply(x, self.weight, self.epsilon, self.in_fp32)


@dataclass(frozen=True)
class Projections:
    """Holds modules and not weights, which FSDP replaces as it gathers them."""

    layers: Sequence[Any]
    device: Device
    dtype: torch.dtype
    # An RMSNorm that the input goes through first.
    norm: Norm | None = None
    activation: Activation = Activation.SILU

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        """From (tokens, in), each layer's (tokens, out). With a `gate`, the input is `activation(gate) * x`."""
        parts: list[Tensor | None] = []
        scales = []
        for layer in self.layers:
            *tensors, scale = _parts_of(layer)
            parts += [part if part is None or part.dtype == self.dtype else part.to(self.dtype) for part in tensors]
            scales.append(scale)
        norm_weight = None if self.norm is None else self.norm.weight
        if torch.is_grad_enabled():
            return _Projections.apply(self, scales, x, gate, norm_weight, *parts)
        inverse = None if self.norm is None else inverse_rms(x, self.norm.epsilon)
        return self.outputs(self.inputs(x, gate, inverse, norm_weight), scales, parts)[0]

    def inputs(self, x: Tensor, gate: Tensor | None, inverse: Tensor | None, norm_weight: Tensor | None) -> Tensor:
        if self.norm and inverse is not None and norm_weight is not None:
            x = normalise(x, inverse, norm_weight, self.norm.in_fp32)
        return (x if gate is None else self.activation.forward(gate).mul_(x)).to(self.dtype)

    def weight(self, index: int, parts: Sequence[Any]) -> Tensor:
        weight = parts[index * _PARTS + _WEIGHT]
        return _base_of(self.layers[index]).dequantised(self.dtype) if weight is None else weight

    def outputs(self, inputs: Tensor, scales: Sequence[float], parts: Sequence[Any]) -> tuple[list[Tensor], Any]:
        """Also gives `low_rank`, which the backward pass needs."""
        lora_as = [lora_a for lora_a in parts[_LORA_A::_PARTS] if lora_a is not None]
        low_rank = functional.linear(inputs, _stacked(lora_as)) if lora_as else None
        low_ranks = iter(_columns_of(low_rank, lora_as))
        outputs = []
        for index, scale in enumerate(scales):
            _, bias, _, lora_b = parts[index * _PARTS : (index + 1) * _PARTS]
            weight = self.weight(index, parts)
            if lora_b is None:
                output = self.device.linear(inputs, weight, bias)
            elif self.dtype == torch.float32:
                output = self.device.linear(inputs, weight, bias).addmm_(next(low_ranks), lora_b.T, alpha=scale)
            else:
                # In this order the sum is rounded once. Added to a half-precision product that is already rounded,
                # a young adapter's small update would be lost.
                output = functional.linear(next(low_ranks), lora_b).addmm_(inputs, weight.T, beta=scale)
                output = output if bias is None else output.add_(bias)
            outputs.append(output)
        return outputs, low_rank


class _Projections(torch.autograd.Function):
    """Keeps what it was given, and makes the normalised or gated input again: that is cheap, and it is wide."""

    @staticmethod
    def forward(
        ctx: Any, group: Projections, scales: list[float], x: Tensor, gate: Tensor | None, norm_weight: Any, *parts: Any
    ) -> tuple[Tensor, ...]:
        inverse = None if group.norm is None else inverse_rms(x, group.norm.epsilon)
        outputs, low_rank = group.outputs(group.inputs(x, gate, inverse, norm_weight), scales, parts)
        ctx.group, ctx.scales = group, scales
        is_needed = gate is not None or inverse is not None or any(ctx.needs_input_grad[5:])
        ctx.save_for_backward(x if is_needed else None, gate, norm_weight, inverse, low_rank, *parts)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, norm_weight, inverse, low_rank, *parts = ctx.saved_tensors
        group: Projections = ctx.group
        device, wanted = group.device, ctx.needs_input_grad[5:]
        if gate is not None:
            activated = group.activation.forward(gate)
            inputs = activated * x
        elif any(wanted):
            inputs = group.inputs(x, None, inverse, norm_weight)

        # The weights' gradients, in the order of `parts`: B's first, since A's needs `low_rank_grad`.
        part_grads: list[Tensor | None] = [None] * len(parts)
        adapted = [index for index in range(len(grads)) if parts[index * _PARTS + _LORA_A] is not None]
        lora_as = [parts[index * _PARTS + _LORA_A] for index in adapted]
        low_rank_grads = []
        for index, own_low_rank in zip(adapted, _columns_of(low_rank, lora_as), strict=True):
            grad, lora_b, scale = grads[index], parts[index * _PARTS + _LORA_B], ctx.scales[index]
            low_rank_grads.append(_product(grad, lora_b, scale))
            part_grads[index * _PARTS + _LORA_B] = (
                _product(grad.T, own_low_rank, scale) if wanted[index * _PARTS + _LORA_B] else None
            )
        low_rank_grad = _stacked(low_rank_grads, dim=1) if adapted else None
        if low_rank_grad is not None and any(wanted[_LORA_A::_PARTS]):
            for index, lora_a_grad in zip(
                adapted, (low_rank_grad.T @ inputs).split(list(map(len, lora_as))), strict=True
            ):
                part_grads[index * _PARTS + _LORA_A] = lora_a_grad
        for index, grad in enumerate(grads):
            if wanted[index * _PARTS + _WEIGHT]:
                part_grads[index * _PARTS + _WEIGHT] = device.linear(grad.T, inputs.T)
            if wanted[index * _PARTS + _BIAS]:
                part_grads[index * _PARTS + _BIAS] = grad.sum(0)

        # The gradient of `inputs`, (tokens, in), and from it those of what came before: the gate or the norm.
        x_grad = gate_grad = norm_grad = None
        if any(ctx.needs_input_grad[2:5]):
            x_grad = None if low_rank_grad is None else low_rank_grad @ _stacked(lora_as)
            for index, grad in enumerate(grads):
                weight = group.weight(index, parts)
                x_grad = device.linear(grad, weight.T) if x_grad is None else device.add_linear(x_grad, grad, weight.T)
        if x_grad is not None and gate is not None:
            gate_grad = group.activation.backward(torch.mul(x_grad, x, out=inputs), gate)
            x_grad *= activated
        elif x_grad is not None and inverse is not None:
            x_grad, norm_grad = normalise_backward(x_grad, x, inverse, norm_weight)
        return None, None, x_grad, gate_grad, norm_grad, *part_grads


def _base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, lora.Linear) else layer


def _parts_of(layer: Any) -> tuple[Any, Any, Any, Any, float]:
    base = _base_of(layer)
    weight = None if isinstance(base, Nf4Linear) else base.weight
    if base is layer or layer.disable_adapters or layer.merged:
        return weight, base.bias, None, None, 0.0
    ((name, lora_a),) = layer.lora_A.items()
    return weight, base.bias, lora_a.weight, layer.lora_B[name].weight, layer.scaling[name]


def _stacked(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _columns_of(low_rank: Tensor | None, lora_as: Sequence[Tensor]) -> Sequence[Tensor]:
    if low_rank is None:
        return []
    return [low_rank] if len(lora_as) == 1 else low_rank.split([len(lora_a) for lora_a in lora_as], dim=1)


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
