"""Cutting requests into groups, which share a prompt, and groups into decode batches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tunefork._distributed.ranks import Ranks


@dataclass(frozen=True)
class SamplingRequest:
    prompt: NDArray[np.int32]
    key: tuple[int, ...]
    """With a sample's number and a token's position, it decides the noise. For example: seed, step and record."""
    count: int


@dataclass(frozen=True)
class SampleGroup:
    """Some of one request's samples."""

    prompt: NDArray[np.int32]
    key: tuple[int, ...]
    request: int
    samples: range

    def __len__(self) -> int:
        return len(self.samples)

    def cut(self, most: int) -> list["SampleGroup"]:
        return [replace(self, samples=self.samples[start : start + most]) for start in range(0, len(self), most)]


def own_share(requests: Sequence[SamplingRequest], ranks: Ranks) -> list[SampleGroup]:
    """Each rank takes an equal run of all the samples, so only a request at the end of a run is split."""
    total = sum(request.count for request in requests)
    start, stop = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    groups = []
    for index, request in enumerate(requests):
        if samples := range(max(start, 0), min(stop, request.count)):
            groups.append(SampleGroup(request.prompt, request.key, index, samples))
        start, stop = start - request.count, stop - request.count
    return groups


def next_decode_batch(
    waiting: Sequence[SampleGroup],
    kind: Callable[[SampleGroup], Hashable],
    fits: Callable[[Sequence[SampleGroup]], bool],
) -> tuple[list[SampleGroup], list[SampleGroup]]:
    """The leading groups that are of one kind and fit together, and the rest. It takes one sample at least."""
    first, *rest = waiting
    while len(first) > 1 and not fits([first]):
        first, second = first.cut((len(first) + 1) // 2)
        rest.insert(0, second)
    batch = [first]
    while rest and kind(rest[0]) == kind(first) and fits([*batch, rest[0]]):
        batch.append(rest.pop(0))
    return batch, rest
