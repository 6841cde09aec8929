"""A step's metrics: its loss, from the sums of many micro-batches and ranks, and its tokens, time and memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from tunefork._core.sequences import TokenSequence
from tunefork._devices import Device
from tunefork._distributed.ranks import Ranks
from tunefork._models.flops import FlopCounter
from tunefork._models.policy import Policy
from tunefork._training.tracer import Tracer

# One line of metrics.jsonl.
Metrics = dict[str, Any]


class MetricAccumulator:
    """Every rank must add the same names in the same order."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, sums: Mapping[str, Tensor], is_counted: bool) -> None:
        """Sums that are not counted are left out, even those that are not finite."""
        for name, value in sums.items():
            self._parts[name] += [value.detach().to(self._device.torch, torch.float32)] if is_counted else []

    def all_reduce(self, ranks: Ranks) -> dict[str, float]:
        """The totals over all ranks, in one read from the device."""
        zero = torch.zeros((), device=self._device.torch)
        totals = torch.stack([torch.stack([zero, *parts]).sum() for parts in self._parts.values()])
        return dict(zip(self._parts, ranks.all_reduce_sum(totals).tolist(), strict=True))


def mean_metrics(
    weights: Mapping[str, float], sums: Mapping[str, float], counts: Mapping[str, float]
) -> dict[str, float]:
    """The loss, and the mean of each sum. A term that is the whole loss is not given twice."""
    means = {name: total / counts[name] for name, total in sums.items() if counts[name]}
    loss = sum(weight * means.get(term, 0.0) for term, weight in weights.items())
    if "loss" in sums:
        loss = means.pop("loss", math.nan)
    if list(weights.values()) == [1]:
        means.pop(next(iter(weights)), None)
    return {"loss": loss, **means}


class Purpose(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    # The forward passes that prepare a step cost operations, and add nothing to its tokens.
    NO_GRAD = auto()
    SAMPLING = auto()


class ThroughputMeter:
    def __init__(self, policy: Policy, ranks: Ranks, peak_flops: float) -> None:
        """`peak_flops` is that of one device."""
        self._ranks = ranks
        self._policy = policy
        self._peak_flops = peak_flops * ranks.size
        self._flops_of = FlopCounter(policy)
        self._tracer = Tracer(policy.device)
        self.phase = self._tracer.phase
        self.restart()

    def restart(self) -> None:
        """Time since the last reading, such as that of writing files, counts for no step."""
        self._tokens: Counter[str] = Counter()
        self._flops = 0.0
        self._tracer.reset()

    def count(self, micro_batches: Sequence[Sequence[TokenSequence]], purpose: Purpose) -> None:
        for sequences in micro_batches:
            self._flops += self._flops_of(sequences, trains=purpose is Purpose.TRAINING)
            targets = sum(sequence.target_count for sequence in sequences)
            if purpose is Purpose.SAMPLING:
                self._tokens.update(sampled_tokens=targets)
            elif purpose is not Purpose.NO_GRAD:
                computed = self._policy.computed_tokens(sequences)
                self._tokens.update(tokens=sum(map(len, sequences)), trained_tokens=targets, computed_tokens=computed)

    def read(self) -> dict[str, Any]:
        """Work is that of all ranks, memory that of the fullest, and times are this rank's."""
        metrics = self._tracer.collect(self._flops or None, self._peak_flops)
        peaks = ("peak_memory_bytes", "peak_host_memory_bytes")
        highest = zip(peaks, self._ranks.all_reduce_max([metrics.get(name, 0) for name in peaks]), strict=True)
        return {**self._tokens, **metrics, **{name: peak for name, peak in highest if name in metrics}}
