"""Expert parallelism: each rank of a group holds some of every layer's experts, and the tokens travel to them.

The experts' LoRA is a hundredth of their size, and is sharded like any other weight. A rank uses its own experts' part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from tunefork._devices import upload
from tunefork._distributed.groups import RankGroup
from tunefork._kernels.experts import Routing
from tunefork._kernels.nf4 import BLOCK
from tunefork._models.nf4 import nf4_weights
from tunefork._models.structure import expert_stacks, outermost_experts


def why_no_expert_parallel(model: nn.Module, size: int, is_quantised: bool) -> str | None:
    if not (found := [experts for _, experts in outermost_experts(model)]):
        return "it is not a mixture of experts"
    for experts in found:
        if not hasattr(experts, "has_gate"):
            return "its experts are not given their tokens by index"
        if experts.num_experts % size:
            return f"{size} does not divide its {experts.num_experts} experts"
        if is_quantised and any(getattr(*each)[0].numel() % BLOCK for each in expert_stacks(experts).values()):
            return "its experts would share blocks of NF4"
    return None


@dataclass(frozen=True)
class ExpertShare:
    """Which experts are here. A module of experts that has been split holds one, as `share`."""

    group: RankGroup
    count: int

    @property
    def own(self) -> slice:
        return slice(self.group.index * self.count, (self.group.index + 1) * self.count)

    def forward(self, local: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`local` is the forward of this rank's experts. To them, each row is a token that meets one expert."""
        group, routing = self.group, Routing.of(chosen, self.count * self.group.size)
        by_expert = self._row_counts(routing)
        sent, received = by_expert.sum(2).tolist()
        rows = group.exchange(hidden.index_select(0, routing.tokens), sent, received)
        # With one row of zeros, a rank whose experts got no token still has a backward pass.
        experts = np.append(np.tile(np.arange(self.count), group.size).repeat(by_expert[1].flatten()), 0)
        rows, experts_of_rows = functional.pad(rows, (0, 0, 0, 1)), upload(experts[:, None], rows.device)
        outputs = local(rows, experts_of_rows, weights.new_ones(len(rows), 1))[:-1]
        return routing.combine(group.exchange(outputs, received, sent), weights).to(hidden.dtype)

    def _row_counts(self, routing: Routing) -> np.ndarray:
        """(2, ranks, experts of a rank): the rows to send, and those to receive. It waits for the device."""
        sent = routing.ends - functional.pad(routing.ends[:-1], (1, 0))
        return np.reshape(torch.stack([sent, self.group.exchange(sent)]).tolist(), (2, self.group.size, self.count))


def share_of(experts: nn.Module) -> ExpertShare | None:
    return vars(experts).get("share")


def keep_own_experts(module: nn.Module, group: RankGroup) -> list[nn.Parameter]:
    """Drops the other ranks' experts from a module that holds them all. Gives the weights that were cut."""
    kept = []
    for outer, experts in outermost_experts(module):
        if share_of(experts):
            continue
        experts.share = share = ExpertShare(group, experts.num_experts // group.size)
        experts.num_experts = share.count
        for stack in nf4_weights(experts):
            stack.shape, stack.packed_bytes = (share.count, *stack.shape[1:]), stack.packed_bytes // group.size
        for owner in (experts, *nf4_weights(experts)):
            for name, whole in list(owner.named_parameters(recurse=False)):
                kept.append(nn.Parameter(whole.detach().chunk(group.size)[group.index].clone(), whole.requires_grad))
                setattr(owner, name, kept[-1])
        for adapter in (each for each in outer.modules() if isinstance(each, ParamWrapper)):
            # peft adds either of these to the stack, by its version and the dtype.
            for name in {"get_delta_weight", "get_delta_factors"} & set(dir(adapter)):
                setattr(adapter, name, partial(_cut_to, share.own, getattr(adapter, name)))
    return kept


def _cut_to(own: slice, of_all_experts: Callable[..., Any], *arguments: Any) -> Any:
    result = of_all_experts(*arguments)
    return result[own] if isinstance(result, Tensor) else (result[0][own], result[1][own], *result[2:])
