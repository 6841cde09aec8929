"""From the sums of many micro-batches, on many ranks, to a loss and its metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tunefork._devices import Device
from tunefork._distributed.ranks import Ranks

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
