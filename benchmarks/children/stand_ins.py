"""An accelerator's path on a device that has none of its kernels: each is emulated, and counted as one call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tunefork._checks.fast_paths import ForwardPlan
from tunefork._core.choices import Choice
from tunefork._devices import Device
from tunefork._job import plan
from tunefork._kernels.attention import varlen
from tunefork._kernels.candidates import Operator
from tunefork._kernels.compiled import Fused

_KERNELS = {Operator.ATTENTION: "varlen"} | dict.fromkeys(
    [Operator.NORM, Operator.ROTARY, Operator.GATE, Operator.HEAD], "compiled"
)


def emulated_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    *,
    scale: float,
    window_size: tuple[int, int],
    enable_gqa: bool = False,
) -> Tensor:
    """`varlen_attn` as FlashAttention defines it: a sequence's last query lines up with its last key."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    (left, right), outputs = window_size, []
    for asking, seen in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        queries, keys, values = query[slice(*asking)], key[slice(*seen)], value[slice(*seen)]
        assert len(queries) <= most_queries
        assert len(keys) <= most_keys
        ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        hidden = (ahead > right) | (ahead < -left if left >= 0 else False)
        scores = (torch.einsum("qhd,khd->hqk", queries, keys) * scale).masked_fill(hidden.to(query.device), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values))
    return torch.cat(outputs)


@contextmanager
def accelerator_path(as_one_call: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    """`as_one_call` runs a function that stands for one fused kernel."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, attend: Callable[..., Tensor], *states: Tensor) -> Tensor:
            ctx.states = [each.detach().requires_grad_() for each in states]
            # Recomputation must see what the real kernel saves, and not the emulation's insides.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
                ctx.output = as_one_call(lambda: attend(*ctx.states))
            ctx.save_for_backward(*states)
            return ctx.output.detach()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            assert len(ctx.saved_tensors) == len(ctx.states)
            return None, *as_one_call(lambda: torch.autograd.grad(ctx.output, ctx.states, grad))

    def attend(*arguments: Any, **options: Any) -> Tensor:
        return Attention.apply(lambda *states: emulated_varlen(*states, *arguments[3:], **options), *arguments[:3])

    def choose_kernels(*arguments: Any) -> ForwardPlan:
        paths = next(each for each in arguments if isinstance(each, ForwardPlan))
        return replace(paths, kernels={operator: Choice(name, "a stand-in") for operator, name in _KERNELS.items()})

    def compiled(fused: Fused) -> Callable[..., Any]:
        return lambda *arguments: as_one_call(lambda: fused.formula(*arguments))

    with ExitStack() as stack:
        stack.enter_context(patch.object(varlen, "varlen_attn", attend))
        stack.enter_context(patch.object(Fused, "compiled", property(compiled)))
        stack.enter_context(patch.object(plan, "choose_kernels", choose_kernels))
        stack.enter_context(patch.object(Device, "why_no_fused_adamw", lambda _: None))
        yield
