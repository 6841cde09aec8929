"""The log-likelihoods of continuations, through the prefix forest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median_low

import numpy as np
import torch
from torch import Tensor

from tunefork._core.errors import RunFailedError
from tunefork._core.forest import shared_lengths
from tunefork._core.sequences import TokenSequence
from tunefork._distributed.parallel import Parallel
from tunefork._job.building import frozen_context
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy
from tunefork._objectives.base import BatchItem, sequences_of
from tunefork._training.metrics import Purpose
from tunefork._training.micro_batching import MicroBatch
from tunefork._training.workload import tokens_held_for

# The sum over a sequence's targets, and whether each of them is the likeliest token.
Likelihood = tuple[float, bool]


class Likelihoods:
    def __init__(self, policy: Policy, parallel: Parallel, micro_tokens: int | None) -> None:
        self._policy, self._parallel = policy, parallel
        # The user's, or what is left after memory has run out.
        self._fixed_tokens = micro_tokens

    def of(self, sequences: Sequence[TokenSequence]) -> Iterator[dict[TokenSequence, Likelihood]]:
        """A micro-batch at a time."""
        policy, tokens = self._policy, self._fixed_tokens or self._busy_tokens(sequences)
        runner = frozen_context(self._parallel, policy, tokens).runner
        budget = runner.budget
        for items in budget.cut([BatchItem([each]) for each in sequences])[0]:
            try:
                for attempt in runner.attempts(items, Purpose.NO_GRAD):
                    with attempt as micro_batches:
                        found = self._read(micro_batches)
            except RunFailedError:
                raise RunFailedError(
                    f"{policy.device} ran out of memory on a single request of a benchmark. Lower --benchmark-length."
                ) from None
            if budget.micro_tokens != tokens:
                self._fixed_tokens = budget.micro_tokens
            yield found

    def _busy_tokens(self, sequences: Sequence[TokenSequence]) -> int:
        """Each micro-batch computes the shots again, so they should be a small share of it."""
        prefix, saturating = median_low(shared_lengths(sequences) or [0]), self._policy.device.saturating_tokens
        return tokens_held_for(prefix + saturating, self._policy, sequences) + min(4 * prefix, 2 * saturating)

    @torch.no_grad()
    def _read(self, micro_batches: Iterable[MicroBatch[BatchItem]]) -> dict[TokenSequence, Likelihood]:
        found = {}
        for micro_batch in micro_batches:
            sequences = sequences_of(micro_batch.items)
            values = self._policy(sequences, read=self._readout).cpu().numpy().astype(np.float64)
            parts = np.split(values, np.cumsum([each.target_count for each in sequences]))
            for sequence, part in zip(sequences, parts, strict=False):
                found[sequence] = float(part[:, 0].sum()), bool(part[:, 1].all())
        return found

    def _readout(self, sequences: Sequence[TokenSequence], _run: Callable[[], Tensor], targets: Tensor) -> Tensor:
        """For each target: its log-probability, and 1 if it is the likeliest token."""
        policy = self._policy
        # A target is read at the position before it, so the last token stays out. It may lie past the context.
        states = policy.target_states([TokenSequence(each.ids[:-1], each.trained) for each in sequences])
        if FastPath.HEAD not in policy.fast_paths:
            return _columns(states, targets)
        head, layer, dtype = policy.chunked_head, policy.output_layer, policy.precision.dtype
        hidden, weight = states.to(dtype), layer.weight.to(dtype)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        chunks = head.chunks(hidden, weight)
        return torch.cat([_columns(head.logits(hidden[rows], weight, bias), targets[rows]) for rows in chunks])


def _columns(logits: Tensor, targets: Tensor) -> Tensor:
    logprobs = logits.log_softmax(dim=1).gather(1, targets[:, None])[:, 0]
    return torch.stack([logprobs, (logits.argmax(dim=1) == targets).float()], dim=1)
