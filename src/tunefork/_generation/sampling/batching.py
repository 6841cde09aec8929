"""Cutting requests into groups, which share a prompt, and groups into decode batches."""

from collections import deque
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
    samples: Sequence[int]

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


def take_decode_batch(
    waiting: deque[SampleGroup],
    kind: Callable[[SampleGroup], Hashable],
    fits: Callable[[Sequence[SampleGroup]], bool],
) -> list[SampleGroup]:
    """Removes the leading groups that are of one kind and fit together. It takes one sample at least."""
    first = waiting.popleft()
    while len(first) > 1 and not fits([first]):
        first, second = first.cut((len(first) + 1) // 2)
        waiting.appendleft(second)
    batch = [first]
    while waiting and kind(waiting[0]) == kind(first) and fits([*batch, waiting[0]]):
        batch.append(waiting.popleft())
    return batch
