"""The load-balancing loss of a mixture of experts (Switch Transformer), over all the tokens of a step.

    loss = experts * sum over e of share[e] * mean_probability[e]

`share[e]` is the part of the tokens that is routed to expert `e`, and has no gradient. Given the step's shares,
the loss is a sum over tokens, and so does not depend on the micro-batches or the ranks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tunefork._models.routers import RouterCall
from tunefork._models.structure import experts_per_token
from tunefork._objectives.base import BatchItem, sequences_of
from tunefork._training.micro_batching import MicroBatch, MicroBatchRunner

ROUTER_TERM = "router_loss"
Sums = Mapping[str, Tensor]


@dataclass
class RouterLoss:
    runner: MicroBatchRunner
    weight: float
    # (experts,), for the current step.
    _shares: Tensor | None = None

    @torch.no_grad()
    def begin_step(self, micro_batches: Iterable[MicroBatch[BatchItem]]) -> None:
        """A step of several micro-batches needs a pass of its own to find the shares."""
        parallel, planned = self.runner.parallel, list(micro_batches)
        self._shares = None
        if parallel.ranks.all_reduce_max([len(planned)])[0] == 1:
            return
        counts = []
        with self.runner.meter.phase("routing"):
            for micro_batch in micro_batches:
                with self.runner.policy.routers.recording() as calls:
                    parallel.forward(sequences_of(micro_batch.items))
                counts.append(self._counts(calls, micro_batch))
        self._shares = self._shares_from(torch.stack(counts).sum(0))

    def added_to(self, loss_sums: Callable[[], Sums], micro_batch: MicroBatch[BatchItem]) -> Sums:
        """The objective's sums, and this loss's sum over the micro-batch's tokens."""
        with self.runner.policy.routers.recording() as calls:
            sums = loss_sums()
        shares = self._shares_from(self._counts(calls, micro_batch)) if self._shares is None else self._shares
        # Products by hand, since autocast or TF32 would round a matrix product.
        terms = [
            (logits.float().softmax(-1) * shares * call.weights[:, None]).sum() / len(call.logits)
            for call in calls
            for logits in call.logits
        ]
        return {**sums, ROUTER_TERM: len(shares) * self.runner.policy.context.sum(torch.stack(terms).sum())}

    @torch.no_grad()
    def _counts(self, calls: Sequence[RouterCall], micro_batch: MicroBatch[BatchItem]) -> Tensor:
        """How many tokens each expert gets, over all layers."""
        top_k = experts_per_token(self.runner.policy.model.config)
        counts = []
        for logits, weights in ((logits, call.weights) for call in calls for logits in call.logits):
            is_chosen = torch.zeros_like(logits, dtype=torch.float32).scatter_(1, logits.topk(top_k).indices, 1)
            counts.append((is_chosen * weights[:, None]).sum(0))
        return torch.stack(counts).sum(0) * (not micro_batch.is_filler)

    def _shares_from(self, counts: Tensor) -> Tensor:
        """As in transformers, they add up to the number of experts that a token takes."""
        totals = self.runner.parallel.ranks.all_reduce_sum(counts)
        return totals / totals.sum() * experts_per_token(self.runner.policy.model.config)
