"""The finer half of the start-up check in half precision, where a deep model's rounding would hide a wrong gradient.

The kernels are checked alone, in the run's dtype, and the fused layers one at a time, in fp32.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from tunefork._core.private_api import tree_map
from tunefork._core.sequences import TokenSequence
from tunefork._kernels.candidates import Operator
from tunefork._kernels.trials import LIMITS, KernelTrial, relative_gap
from tunefork._kernels.widths import Widths
from tunefork._models.fast.attention import WANTED_NODES
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy
from tunefork._models.quantization.modules import dequantising_to_fp32

_LAYER_LIMIT = 5e-3
_ROWS = 48


def exact_disagreement(policy: Policy, probe: Sequence[TokenSequence]) -> str | None:
    """For the fast paths that are on."""
    gaps = [(what, gap, LIMITS[policy.precision.name]) for what, gap in _kernel_gaps(policy)]
    if FastPath.LAYERS in policy.fast_paths:
        gaps += [(what, gap, _LAYER_LIMIT) for what, gap in _layer_gaps(policy, probe)]
    excesses = (each for each in gaps if not each[1] <= each[2])
    return next((f"{what} is off by {gap:.1e}, over the limit of {limit:.0e}" for what, gap, limit in excesses), None)


def _kernel_gaps(policy: Policy) -> Iterator[tuple[str, float]]:
    operators = [Operator.HEAD] if FastPath.HEAD in policy.fast_paths else []
    operators += [Operator.ATTENTION] if policy.patches.uses_forest_attention else []
    operators += [Operator.NORM, Operator.ROTARY, Operator.GATE] if FastPath.LAYERS in policy.fast_paths else []
    for operator in operators:
        yield from KernelTrial(operator, policy.device, policy.precision, Widths()).gaps(_ROWS)


def _layer_gaps(policy: Policy, probe: Sequence[TokenSequence]) -> list[tuple[str, float]]:
    """Of the first layer of each kind, on what a pass gives it. Inside that pass, FSDP has gathered its weights."""
    unchecked: dict[Hashable, nn.Module] = {}
    for layer in policy.layers:
        unchecked.setdefault((type(layer), *(weight.shape for weight in layer.parameters())), layer)
    layers = set(unchecked.values())
    gaps: list[tuple[str, float]] = []

    def check(layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if layer in layers:
            layers.remove(layer)
            inputs = arguments, {name: each for name, each in keywords.items() if name != WANTED_NODES}
            gaps.extend(_gaps_in_fp32(policy, layer, *tree_map(_upcast, inputs)))

    hooks = [layer.register_forward_pre_hook(check, with_kwargs=True) for layer in layers]
    try:
        with torch.no_grad():
            policy(probe[:2])
    finally:
        for hook in hooks:
            hook.remove()
    return gaps


def _gaps_in_fp32(
    policy: Policy, layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Iterator[tuple[str, float]]:
    weights = {name: _upcast(each).requires_grad_(each.requires_grad) for name, each in layer.named_parameters()}
    trained = {name: each for name, each in weights.items() if each.requires_grad}
    hidden = (arguments[0] if arguments else keywords["hidden_states"]).requires_grad_()
    incoming = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden.device)

    def forward_backward() -> Sequence[Tensor]:
        output = layer.forward(*arguments, **keywords)
        # Without the residual, which would dilute a fault.
        update = (output if isinstance(output, Tensor) else output[0]) - hidden
        sources = [hidden, *trained.values()]
        return update.detach(), *torch.autograd.grad(update, sources, incoming, materialize_grads=True)

    results = []
    for is_fused in (True, False):
        no_autocast = torch.autocast(hidden.device.type, enabled=False)
        with policy.patches.in_fp32(is_fused), dequantising_to_fp32(layer), torch.enable_grad(), no_autocast:
            upcast = {f"layer.{name}": each for name, each in weights.items()}
            results.append(functional_call(_Holder(layer), upcast, (forward_backward,)))
    # Some gradients are zero but for rounding, as that of a bias which softmax cancels.
    least = 1e-3 * max(float(each.norm()) for each in results[1][1:])
    names = ["the result", "the gradient of the input", *(f"the gradient of {name}" for name in trained)]
    for name, fused, plain in zip(names, *results, strict=True):
        yield f"in one layer in fp32, {name}", relative_gap(fused, plain, 1e-20 if name == names[0] else least)


class _Holder(nn.Module):
    """Lets `functional_call` swap a layer's weights without calling the layer, whose hooks are FSDP's."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


def _upcast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().float() if value.is_floating_point() else value.detach()
