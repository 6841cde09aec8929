"""The fused layers' stand-ins for decoding, where a pass has few rows and no gradient, so each call's own cost counts.

Adapters are not merged: that would take a second copy of the weights, or round the frozen ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from tunefork._models.fused import fused_forwards
from tunefork._models.policy import FastPath, Policy

# With this many rows, a CPU's fp32 product is faster with the weight as its first operand.
_WEIGHT_FIRST_ROWS = range(4, 65)


@contextmanager
def lean_layers(policy: Policy) -> Iterator[None]:
    """Only a module that passed as a fused one is replaced."""
    try:
        if FastPath.LAYERS in policy.fast_paths:
            for module in fused_forwards(policy.model, policy.device, policy.precision.dtype):
                module.forward = _lean_forward(module, policy)
        yield
    finally:
        policy.use(policy.fast_paths)


def goes_weight_first(policy: Policy, rows: int) -> bool:
    return rows in _WEIGHT_FIRST_ROWS and policy.device.is_host and policy.precision.name == "fp32"


def _lean_forward(module: Any, policy: Policy) -> Callable[..., Tensor]:
    # Modules are bound, not weights, which FSDP replaces as it gathers them.
    if isinstance(module, lora.Linear):
        (name,) = module.lora_A
        is_on = not module.disable_adapters and not module.merged
        adapter = (module.lora_A[name], module.lora_B[name], module.scaling[name]) if is_on else None
        return partial(_project, policy, module.base_layer, adapter)
    if isinstance(module, nn.Linear):
        return partial(_project, policy, module, None)
    if hasattr(module, "variance_epsilon"):
        return partial(_normalise, module)
    return partial(type(module).forward, module)


def _project(policy: Policy, layer: Any, adapter: Any, x: Tensor) -> Tensor:
    """In half precision, autocast converts each trainable weight once and keeps it for the following tokens."""
    rows, weight, bias = x.reshape(-1, x.shape[-1]), layer.weight, layer.bias
    if adapter:
        down, up, scale = adapter[0].weight, adapter[1].weight, adapter[2]
    if goes_weight_first(policy, rows.shape[0]):
        # The output stays transposed in memory, and pointwise operators keep it so for the next product.
        columns = rows.t().contiguous()
        output = policy.device.linear(weight, columns.t())
        if adapter:
            output.addmm_(up, down.mm(columns), alpha=scale)
        output = output.t()
    elif weight.dtype == x.dtype == policy.precision.dtype == torch.float32:
        output = policy.device.linear(rows, weight)
        if adapter:
            output.addmm_(functional.linear(rows, down), up.t(), alpha=scale)
    elif adapter:
        # As in training, the sum is rounded once.
        update = functional.linear(functional.linear(rows, down), up)
        output = torch.addmm(update, rows, weight.t(), beta=scale)
    else:
        return functional.linear(x, weight, bias)
    if bias is not None:
        output += bias
    return output.view(*x.shape[:-1], weight.shape[0])


def _normalise(norm: Any, x: Tensor) -> Tensor:
    wide = x.float()
    inverse_rms = wide.square().mean(-1, keepdim=True).add_(norm.variance_epsilon).rsqrt_()
    return norm.weight * (wide * inverse_rms).to(x.dtype)
