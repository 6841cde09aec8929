"""The pointwise operators and the head's softmax as plain formulas, each of which `torch.compile` fuses.

They take what the reference kernels in `pointwise.py` and `softmax.py` take. torch caches what it builds, on disk.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tunefork._core.private_api import mark_rows_dynamic
from tunefork._kernels.pointwise import Activation, Kernel, activate, activation_backward
from tunefork._kernels.softmax import Scaling

# Tuning by the clock would change the order of sums from run to run. Small kernels need no pool of compilers.
_OPTIONS: dict[str, Any] = {"deterministic": True, "compile_threads": 1}


class Fused:
    """One compiled function for any number of rows."""

    def __init__(self, formula: Callable[..., Any]) -> None:
        self.formula = formula

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        # By default torch makes a width dynamic once it has met a second one, as in Qwen3's norms of the heads.
        return torch.compile(self.formula, dynamic=False, options=_OPTIONS)

    def __call__(self, *arguments: Any) -> Any:
        # Another layout, or a tensor that autograd follows, would each be compiled anew.
        plain = [each.detach().contiguous() if isinstance(each, Tensor) else each for each in arguments]
        for each in plain:
            if isinstance(each, Tensor) and (each.ndim > 1 or not each.is_floating_point()):
                mark_rows_dynamic(each)
        return self.compiled(*plain)


def _norm(x: Tensor, weight: Tensor, epsilon: float, in_fp32: bool, dtype: torch.dtype) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * weight).to(dtype)


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, epsilon: float, trains: bool) -> tuple[Tensor, Any]:
    wide, unit_grad = x.float(), grad.float() * weight
    inverse = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    x_grad = (unit_grad - wide * (inverse.square() * (unit_grad * wide).mean(-1, keepdim=True))) * inverse
    return x_grad.to(x.dtype), (grad * wide * inverse).sum(0) if trains else None


def _gate(up: Tensor, gate: Tensor, activation: Activation) -> Tensor:
    return activate(gate, activation) * up


def _gate_backward(grad: Tensor, up: Tensor, gate: Tensor, activation: Activation) -> tuple[Tensor, Tensor, Tensor]:
    activated = activate(gate, activation)
    return grad * activated, activation_backward(grad * up, gate, activation), activated * up


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def halves(x: Tensor) -> Tensor:
        return x.unflatten(-1, (2, -1))

    return tuple(
        (halves(x) * halves(cos) + halves(x).flip(-2) * halves(sin)).flatten(-2).to(x.dtype) for x in (query, key)
    )


def _logits_and_totals(raw: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    logits = scaling.logits(raw.to(torch.float32, copy=True))
    return logits, logits.logsumexp(dim=1, keepdim=True)


def _logprobs(raw: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
    logits, totals = _logits_and_totals(raw, scaling)
    return (logits.gather(1, targets[:, None]) - totals)[:, 0]


def _with_logit_grad(raw: Tensor, targets: Tensor, scaling: Scaling, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    logits, totals = _logits_and_totals(raw, scaling)
    logprobs = logits.gather(1, targets[:, None]) - totals
    is_target = torch.arange(raw.shape[1], device=raw.device, dtype=torch.int32) == targets[:, None].int()
    logit_grad = torch.where(is_target, logprobs.expm1(), (logits - totals).exp())
    if scaling.cap:
        logit_grad = logit_grad * (1 - (logits * (scaling.temperature / scaling.cap)).square())
    return logprobs[:, 0], (logit_grad if factors is None else logit_grad * factors).to(raw.dtype)


NORM = Kernel(Fused(_norm), Fused(_norm_backward))
GATE = Kernel(Fused(_gate), Fused(_gate_backward))
SOFTMAX = Kernel(Fused(_logprobs), Fused(_with_logit_grad))
rotate = Fused(_rotate)
