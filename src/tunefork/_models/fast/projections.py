"""Fused projections: linear layers that share an input, with their LoRA, and the cached operands that they read."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import functional

from tunefork._devices import Device
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.pointwise import Activation, RmsNorm
from tunefork._models.nf4 import Nf4Linear

T = TypeVar("T")


class Weights(NamedTuple):
    """One layer's parameters. A quantised weight is None, so that nothing keeps it."""

    weight: Any
    bias: Any
    lora_a: Any = None
    lora_b: Any = None
    # DoRA's. The bias is added after it has scaled the output.
    magnitude: Any = None
    scale: float = 0.0

    @classmethod
    def of(cls, layer: Any) -> "Weights":
        base = base_of(layer)
        weight = None if isinstance(base, Nf4Linear) else base.weight
        if base is layer or layer.disable_adapters or layer.merged:
            return cls(weight, base.bias)
        ((name, lora_a),) = layer.lora_A.items()
        magnitude = layer.lora_magnitude_vector[name].weight if layer.use_dora[name] else None
        return cls(weight, base.bias, lora_a.weight, layer.lora_B[name].weight, magnitude, layer.scaling[name])

    @property
    def product_bias(self) -> Any:
        return self.bias if self.magnitude is None else None

    @torch.no_grad()
    def row_norms(self, weight: Tensor) -> Tensor:
        """Those of `W + scale * BA`, without forming it. DoRA takes them as constants."""
        with torch.autocast(weight.device.type, enabled=False):
            weight, a, b = weight.float(), self.lora_a.float(), self.lora_b.float() * self.scale
            cross = (2 * (weight @ a.T) + b @ (a @ a.T)) * b
            return (torch.linalg.vector_norm(weight, dim=1).square() + cross.sum(1)).sqrt()


def base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, lora.Linear) else layer


class OperandCache:
    """Holds what is made from weights, for as long as its user says that they stand still."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] | None = None
        # Whether it may hold copies of the base's weights too, which are large.
        self.holds_bases = False
        self.joins = False

    @contextmanager
    def in_use(self, holds_bases: bool, joins: bool = False) -> Iterator[None]:
        """With `joins`, passes without gradients go through `JoinedWeights`."""
        before = self._made, self.holds_bases, self.joins
        self._made, self.holds_bases, self.joins = {}, holds_bases, joins
        try:
            yield
        finally:
            self._made, self.holds_bases, self.joins = before

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if self._made is None:
            return make()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


class JoinedWeights:
    """For decoding: a copy of the layers' weights and their LoRA as one matrix, which the base's never notice.

    In fp32 the LoRA is merged. In half precision that would round a young adapter away, so its B stands beside the
    weight as further columns, and `x @ A.T` beside the input.
    """

    def __init__(self, layers: Sequence[Weights], device: Device, dtype: torch.dtype) -> None:
        self._device = device
        self._widths = [len(each.weight) for each in layers]
        adapted = [each for each in layers if each.lora_a is not None]
        is_beside = bool(adapted) and dtype != torch.float32
        self._lora_a = torch.cat([each.lora_a for each in adapted]).to(dtype) if is_beside else None
        column = inputs = layers[0].weight.shape[1]
        ranks = 0 if self._lora_a is None else len(self._lora_a)
        weight = layers[0].weight.new_zeros(sum(self._widths), inputs + ranks, dtype=dtype)
        for rows, each in zip(weight.split(self._widths), layers, strict=True):
            rows[:, :inputs] = each.weight
            if each.lora_a is not None and is_beside:
                rows[:, column : (column := column + len(each.lora_a))] = each.lora_b * each.scale
            elif each.lora_a is not None:
                rows.addmm_(each.lora_b, each.lora_a, alpha=each.scale)
        self._weight = device.prepared_for_few_rows(weight)
        self._bias = None
        if any(each.product_bias is not None for each in layers):
            self._bias = weight.new_zeros(len(weight))
            for part, each in zip(self._bias.split(self._widths), layers, strict=True):
                part[:] = 0 if each.product_bias is None else each.product_bias

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        if self._lora_a is not None:
            inputs = torch.cat([inputs, functional.linear(inputs, self._lora_a)], dim=1)
        return self._device.linear(inputs, self._weight, self._bias).split(self._widths, dim=1)


# Autograd takes a flat list, so `parts` has these four tensors for each layer in turn.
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

    def __call__(self, device: Device, x: Tensor) -> Tensor:
        norm, weight = kernel(Operator.NORM, device), self.weight
        dtype = x.dtype if self.in_fp32 else torch.promote_types(x.dtype, weight.dtype)
        run = partial(RmsNorm.apply, norm) if torch.is_grad_enabled() else norm.forward
        return run(x.reshape(-1, x.shape[-1]), weight, self.epsilon, self.in_fp32, dtype).view(x.shape)


@dataclass(frozen=True, eq=False)
class Projections:
    """Linear layers that read the same input, with their LoRA and the norm or gate before them, as one function.

    Each layer gives `inputs @ W.T + scale * (inputs @ A.T) @ B.T`, where `inputs` is (tokens, in), W is (out, in), A is
    (rank, in) and B is (out, rank). The layers' A matrices are stacked, so one product gives `low_rank` for them all:
    (tokens, the sum of their ranks). The class holds modules, since FSDP replaces their weights as it gathers them.
    """

    layers: Sequence[Any]
    device: Device
    dtype: torch.dtype
    cache: OperandCache = field(default_factory=OperandCache)
    # An RMSNorm that the input goes through first.
    norm: Norm | None = None
    activation: Activation = Activation.SILU

    def __call__(self, x: Tensor, gate: Tensor | None = None) -> Sequence[Tensor]:
        """From (tokens, in), each layer's (tokens, out). With a `gate`, the input is `activation(gate) * x`."""
        norm_weight = None if self.norm is None else self.norm.weight
        if torch.is_grad_enabled():
            weights = self._weights()
            parts = (part for each in weights for part in (each.weight, each.product_bias, each.lora_a, each.lora_b))
            outputs = _Projections.apply(self, weights, x, gate, norm_weight, *parts)
        elif self.cache.joins:
            weights = self.cache.get((self, "weights"), self._weights)
            joined = self.cache.get((self, "joined"), lambda: JoinedWeights(weights, self.device, self.dtype))
            outputs = joined(self.inputs(x, gate, norm_weight))
        else:
            weights = self._weights()
            outputs = self.outputs(self.inputs(x, gate, norm_weight), weights, *self.operands(weights))[0]
        return [
            output if each.magnitude is None else self._with_magnitude(index, each, output)
            for index, (each, output) in enumerate(zip(weights, outputs, strict=True))
        ]

    @property
    def product(self) -> Callable[..., Tensor]:
        return partial(kernel(Operator.PRODUCT, self.device), self.device)

    def inputs(self, x: Tensor, gate: Tensor | None, norm_weight: Tensor | None) -> Tensor:
        if self.norm:
            norm = kernel(Operator.NORM, self.device)
            return norm.forward(x, norm_weight, self.norm.epsilon, self.norm.in_fp32, self.dtype)
        if gate is not None:
            return kernel(Operator.GATE, self.device).forward(x, gate, self.activation)
        return x.to(self.dtype)

    def operands(self, weights: Sequence[Weights]) -> tuple[Any, list[Any], list[Any]]:
        """In the products' dtype: all the A matrices stacked, each layer's B, and each layer's weight."""

        def adapter() -> tuple[Any, list[Any]]:
            lora_as = [each.lora_a for each in weights if each.lora_a is not None]
            return self._cast(_stacked(lora_as) if lora_as else None), [self._cast(each.lora_b) for each in weights]

        def bases() -> list[Any]:
            return [self._cast(each.weight) for each in weights]

        lora_a, lora_bs = self.cache.get((self, "adapter"), adapter)
        return lora_a, lora_bs, self.cache.get((self, "bases"), bases) if self.cache.holds_bases else bases()

    def base_weight(self, index: int, cast: Tensor | None) -> Tensor:
        return base_of(self.layers[index]).dequantised(self.dtype) if cast is None else cast

    def outputs(
        self, inputs: Tensor, weights: Sequence[Weights], lora_a: Any, lora_bs: Sequence[Any], bases: Sequence[Any]
    ) -> tuple[list[Tensor], Any]:
        """Also gives `low_rank`, which the backward pass needs."""
        product = self.product
        low_rank = None if lora_a is None else product([(inputs, lora_a)])
        low_ranks = iter(_columns_of(low_rank, lora_bs))
        outputs = []
        for index, (each, lora_b) in enumerate(zip(weights, lora_bs, strict=True)):
            bias = self._cast(each.product_bias)
            if each.weight is None and (exact := base_of(self.layers[index]).few_rows_product(inputs)) is not None:
                if lora_b is not None:
                    exact.add_(functional.linear(next(low_ranks), lora_b), alpha=each.scale)
                outputs.append((exact if bias is None else exact.add_(bias)).to(self.dtype))
                continue
            base = inputs, self.base_weight(index, bases[index])
            if lora_b is None:
                outputs.append(product([base], bias=bias))
            else:
                outputs.append(product([(next(low_ranks), lora_b), base], each.scale, bias))
        return outputs, low_rank

    def _weights(self) -> list[Weights]:
        return [Weights.of(layer) for layer in self.layers]

    def _cast(self, weight: Tensor | None) -> Tensor | None:
        return weight if weight is None or weight.dtype == self.dtype else weight.to(self.dtype)

    def _with_magnitude(self, index: int, weights: Weights, output: Tensor) -> Tensor:
        """DoRA gives each row of the adapted weight a length of its own."""
        norms = self.cache.get((self, index), lambda: weights.row_norms(self.base_weight(index, weights.weight)))
        scaled = output * (weights.magnitude / norms)
        return (scaled if weights.bias is None else scaled + weights.bias).to(self.dtype)


class _Projections(torch.autograd.Function):
    """Keeps what it was given, and makes the normalised or gated input again: that is cheap, and it is wide."""

    @staticmethod
    def forward(
        ctx: Any, group: Projections, weights: list[Weights], x: Tensor, gate: Any, norm_weight: Any, *parts: Any
    ) -> tuple[Tensor, ...]:
        lora_a, lora_bs, bases = group.operands(weights)
        outputs, low_rank = group.outputs(group.inputs(x, gate, norm_weight), weights, lora_a, lora_bs, bases)
        ctx.group, ctx.scales = group, [each.scale for each in weights]
        is_needed = gate is not None or group.norm or any(ctx.needs_input_grad[5:])
        ctx.save_for_backward(x if is_needed else None, gate, norm_weight, low_rank, lora_a, *lora_bs, *bases)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, norm_weight, low_rank, lora_a, *others = ctx.saved_tensors
        lora_bs, bases = others[: len(grads)], others[len(grads) :]
        group: Projections = ctx.group
        device, product, wanted = group.device, group.product, ctx.needs_input_grad[5:]

        part_grads: list[Tensor | None] = [None] * len(wanted)
        adapted = [index for index, lora_b in enumerate(lora_bs) if lora_b is not None]
        low_rank_grads = []
        for index, own_low_rank in zip(adapted, _columns_of(low_rank, lora_bs), strict=True):
            low_rank_grads.append(product([(grads[index], lora_bs[index].T)], ctx.scales[index]))
            if wanted[index * _PARTS + _LORA_B]:
                part_grads[index * _PARTS + _LORA_B] = product([(grads[index].T, own_low_rank.T)], ctx.scales[index])
        low_rank_grad = _stacked(low_rank_grads, dim=1) if adapted else None

        # The gradient of `inputs`, (tokens, in), and from it those of what came before: the gate or the norm.
        inputs = x_grad = gate_grad = norm_grad = None
        if any(ctx.needs_input_grad[2:5]):
            adapter = [] if low_rank_grad is None else [(low_rank_grad, lora_a.T)]
            x_grad = product(adapter + [(grad, group.base_weight(n, bases[n]).T) for n, grad in enumerate(grads)])
            if gate is not None:
                x_grad, gate_grad, inputs = kernel(Operator.GATE, device).backward(x_grad, x, gate, group.activation)
            elif group.norm:
                x_grad, norm_grad = kernel(Operator.NORM, device).backward(
                    x_grad, x, norm_weight, group.norm.epsilon, ctx.needs_input_grad[4]
                )

        # The gradients of the weights that read `inputs`.
        if any(wanted):
            inputs = group.inputs(x, gate, norm_weight) if inputs is None else inputs
            if low_rank_grad is not None and any(wanted[_LORA_A::_PARTS]):
                stacked = product([(low_rank_grad.T, inputs.T)]).float()
                for index, own in zip(adapted, stacked.split(_ranks_of(lora_bs)), strict=True):
                    part_grads[index * _PARTS + _LORA_A] = own
            for index, grad in enumerate(grads):
                if wanted[index * _PARTS + _WEIGHT]:
                    part_grads[index * _PARTS + _WEIGHT] = device.linear(grad.T, inputs.T)
                if wanted[index * _PARTS + _BIAS]:
                    part_grads[index * _PARTS + _BIAS] = grad.sum(0)
        return None, None, x_grad, gate_grad, norm_grad, *part_grads


def _stacked(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _ranks_of(lora_bs: Sequence[Tensor | None]) -> list[int]:
    return [lora_b.shape[1] for lora_b in lora_bs if lora_b is not None]


def _columns_of(low_rank: Tensor | None, lora_bs: Sequence[Tensor | None]) -> Sequence[Tensor]:
    if low_rank is None:
        return []
    return [low_rank] if len(lora_bs) == 1 else low_rank.split(_ranks_of(lora_bs), dim=1)
