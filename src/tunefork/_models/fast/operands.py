"""The weights of linear layers that read the same input, as the products take them, and made only once a step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import functional

from tunefork._devices import Device
from tunefork._models.quantization.modules import Nf4Linear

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
