"""Frozen experts with their LoRA. On every call peft would form `W + BA` for all of them, and keep that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from tunefork._core.private_api import apply_gate
from tunefork._devices import Device
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.experts import (
    FrozenProduct,
    Product,
    Routing,
    low_rank_product,
    packed_batched_product,
    packed_product,
)
from tunefork._kernels.nf4 import Packed
from tunefork._models.expert_parallel import share_of
from tunefork._models.structure import outermost_experts


def grouped_experts(backbone: Any, device: Device, dtype: torch.dtype) -> dict[nn.Module, Callable[..., Tensor]]:
    """A `forward` for each stack of frozen experts, or for the outermost of the peft layers around it."""
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for outer, experts in outermost_experts(backbone):
        if any(weight.requires_grad for weight in experts.parameters()):
            continue
        if type(experts).__name__.endswith("Llama4TextExperts"):
            forwards[outer] = _Experts(outer, experts, device, dtype).for_every_token
        elif hasattr(experts, "has_gate") and not getattr(experts, "has_post_expert_norm", False):
            forwards[outer] = _Experts(outer, experts, device, dtype).for_routed_tokens
    return forwards


class _Experts:
    def __init__(self, outer: nn.Module, experts: Any, device: Device, dtype: torch.dtype) -> None:
        self._experts, self._device, self._dtype = experts, device, dtype
        self._adapters = {each.parameter_name: each for each in outer.modules() if isinstance(each, lora.ParamWrapper)}

    def for_routed_tokens(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """What transformers' experts share. `hidden` is (tokens, size), and the others (tokens, experts for each)."""
        experts, routing = self._experts, Routing.of(chosen, self._experts.num_experts)
        product = partial(kernel(Operator.EXPERTS, self._device), routing, self._device)
        in_nf4 = partial(packed_product, routing, self._device)

        def project(name: str, rows: Tensor) -> Tensor:
            output = self._project(name, rows, product, in_nf4, is_in_first=experts.is_transposed)
            return (
                output + getattr(experts, f"{name}_bias").index_select(0, routing.experts)
                if experts.has_bias
                else output
            )

        rows = hidden.index_select(0, routing.tokens)
        if experts.has_gate:
            rows = apply_gate(experts, project("gate_up_proj", rows))
        else:
            rows = experts.act_fn(project("up_proj", rows))
        return routing.combine(project("down_proj", rows), weights).to(hidden.dtype)

    def for_every_token(self, hidden: Tensor) -> Tensor:
        """Llama 4 gives each expert all tokens, with zeros for those not routed to it: (experts * tokens, size)."""
        rows = hidden.unflatten(0, (self._experts.num_experts, -1))
        in_nf4 = partial(packed_batched_product, self._device)
        project = partial(self._project, product=torch.bmm, in_nf4=in_nf4, is_in_first=True)
        gate, up = project("gate_up_proj", rows).chunk(2, dim=-1)
        return project("down_proj", up * self._experts.act_fn(gate)).flatten(0, 1)

    def _project(self, name: str, rows: Tensor, product: Product, in_nf4: Product, is_in_first: bool) -> Tensor:
        """`in_nf4` is the `product` for a packed stack.

        The stack is stored as (experts, in, out) where `is_in_first`, and otherwise as (experts, out, in).
        """
        nf4_stacks = getattr(self._experts, "nf4_stacks", None)

        def stack() -> Tensor | Packed:
            stored = nf4_stacks[name].packed if nf4_stacks else getattr(self._experts, name).to(self._dtype)
            return stored if is_in_first else stored.mT

        rows = rows.to(self._dtype)
        output = FrozenProduct.apply(rows, in_nf4 if nf4_stacks else product, stack)
        adapter = self._adapters.get(name)
        if adapter is None or adapter.disable_adapters or adapter.merged:
            return output
        ((key, lora_a),) = adapter.lora_A.items()
        # peft lays A out as (experts * rank, width), and B as (width, rank * experts).
        a = lora_a.weight.to(self._dtype).unflatten(0, (adapter.num_experts, -1))
        b = adapter.lora_B[key].weight.to(self._dtype).unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
        if share := share_of(self._experts):
            a, b = a[share.own], b[share.own]
        # It takes `BA` to be (out, in), which is wrong for a stack that is (in, out) without saying so.
        factors = (b, a) if is_in_first and not getattr(self._experts, "is_transposed", False) else (a.mT, b.mT)
        return output.add(low_rank_product(product, rows, *factors), alpha=adapter.scaling[key])
