"""A frozen linear layer that holds its weight in NF4."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunefork._kernels.nf4 import Packed


class Nf4Linear(nn.Module):
    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, is_transposed: bool, by_bitsandbytes: bool) -> None:
        """`is_transposed` says that `weight` is (in, out), as a Conv1D's is."""
        super().__init__()
        packed = Packed.of(weight.T if is_transposed else weight)
        self.out_features, self.in_features = packed.shape
        self.register_buffer("codes", packed.codes)
        self.register_buffer("scales", packed.scales)
        self.bias = bias
        self.by_bitsandbytes = by_bitsandbytes
        self._dtype, self._is_transposed = weight.dtype, is_transposed

    @property
    def weight(self) -> Tensor:
        """A new copy, laid out as the replaced layer's was. peft's DoRA reads it for its norms."""
        weight = self.dequantised(self._dtype)
        return weight.T if self._is_transposed else weight

    @property
    def packed_bytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        packed = Packed(self.codes, self.scales, (self.out_features, self.in_features))
        return packed.values(dtype, self.by_bitsandbytes)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return _Product.apply(x, None if self.bias is None else self.bias.to(x.dtype), self)


class _Product(torch.autograd.Function):
    """Dequantises again on the way back: autograd would keep every layer's whole weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Nf4Linear) -> Tensor:
        ctx.layer = layer
        return functional.linear(x, layer.dequantised(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = grad @ ctx.layer.dequantised(grad.dtype) if ctx.needs_input_grad[0] else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return x_grad, bias_grad, None


def nf4_layers(model: nn.Module) -> list[Nf4Linear]:
    return [module for module in model.modules() if isinstance(module, Nf4Linear)]
