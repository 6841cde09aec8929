"""Cutting requests into groups, which share a prompt, and groups into decode batches."""

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tunefork._distributed.ranks import Ranks
from tunefork._generation.sampling.kv_cache import KeptStates

# A request's key, and the number of one of its samples.
SampleName = tuple[tuple[int, ...], int]


@dataclass(frozen=True)
class SamplingRequest:
    prompt: NDArray[np.int32]
    key: tuple[int, ...]
    """With a sample's number and a token's position, it decides the noise. For example: seed, step and record."""
    count: int
    most_tokens: int | None = None
    """A lower limit than the sampler's."""
    follows: SampleName | None = None
    """The sample of the call before whose tokens this prompt begins with, more or less. Then `count` is 1."""
    may_be_followed: bool = False


@dataclass(frozen=True)
class SampleGroup:
    """Some of one request's samples."""

    prompt: NDArray[np.int32]
    key: tuple[int, ...]
    request: int
    samples: Sequence[int]
    most_tokens: int | None = None
    earlier: KeptStates | None = None
    may_be_followed: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def cut(self, most: int) -> list["SampleGroup"]:
        return [replace(self, samples=self.samples[start : start + most]) for start in range(0, len(self), most)]


def own_share(
    requests: Sequence[SamplingRequest],
    ranks: Ranks,
    kept: Mapping[SampleName, KeptStates],
    holders: Mapping[SampleName, int],
) -> list[SampleGroup]:
    """Each rank takes an equal run of all the samples, so only a request at the end of a run is split.

    A request that follows a sample goes to the rank that holds its states, of which this rank's are `kept`.
    """
    total = sum(request.count for request in requests if request.follows not in holders)
    start, stop = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    groups = []
    for index, request in enumerate(requests):
        earlier = kept.get(request.follows) if request.follows else None
        if request.follows in holders:
            samples = range(earlier is not None)
        else:
            samples = range(max(start, 0), min(stop, request.count))
            start, stop = start - request.count, stop - request.count
        if samples:
            rest = request.most_tokens, earlier, request.may_be_followed
            groups.append(SampleGroup(request.prompt, request.key, index, samples, *rest))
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
