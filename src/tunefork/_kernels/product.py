"""A sum of matrix products, such as a layer's with its LoRA's. This is the reference kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tunefork._devices import Device

# As a linear layer has them: `x` of (rows, depth), and `weight` of (columns, depth).
Term = tuple[Tensor, Tensor]


def product(device: Device, terms: Sequence[Term], scale: float = 1, bias: Tensor | None = None) -> Tensor:
    """The sum of each term's `x @ weight.T`, with the first times `scale`, plus `bias`. It need not record gradients.

    Of several terms, the first is a LoRA's if there is one.
    """
    (x, weight), *others = terms
    if not others:
        if scale == 1:
            return device.linear(x, weight, bias)
        total = x.new_empty(len(x), len(weight)).addmm_(x, weight.T, beta=0, alpha=scale)
    elif x.dtype == torch.float32 and (scale != 1 or bias is not None):
        return product(device, others, bias=bias).addmm_(x, weight.T, alpha=scale)
    else:
        # In this order the sum is rounded once. Added to a half-precision product that is already rounded, a young
        # adapter's small update would be lost.
        total = device.linear(x, weight)
        if scale != 1:
            x, weight = others.pop(0)
            total.addmm_(x, weight.T, beta=scale)
        for term in others:
            total = device.add_linear(total, *term)
    return total if bias is None else total.add_(bias)
