"""Cutting requests into groups that share a prompt and groups into decode batches, and tracking a batch's rows."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._core.forest import Indices, in_forest_order, shared_lengths
from tunefork._core.sequences import Completion, TokenSequence
from tunefork._devices import upload
from tunefork._distributed.ranks import Ranks
from tunefork._generation.sampling.gumbel import seed_of

# A request's key, and the number of one of its samples.
SampleName = tuple[tuple[int, ...], int]
# Completions by the request's index and the sample's number.
Drawn = dict[tuple[int, int], Completion]
# A group joins a decode batch whole, so a larger one is cut into several.
_MAX_GROUP_SIZE = 16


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
    may_be_followed: bool = False
    # The tokens that the group before this one begins with too.
    shared: int = 0

    def __len__(self) -> int:
        return len(self.samples)

    def cut(self, most: int) -> list["SampleGroup"]:
        return [replace(self, samples=self.samples[start : start + most]) for start in range(0, len(self), most)]


def own_share(
    requests: Sequence[SamplingRequest], ranks: Ranks, holders: Mapping[SampleName, int]
) -> list[SampleGroup]:
    """Each rank takes an equal run of all the samples, so only a request at the end of a run is split.

    A request that follows a sample goes to the rank that holds its keys and values.
    """
    total = sum(request.count for request in requests if request.follows not in holders)
    start, stop = (total * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    groups = []
    for index, request in enumerate(requests):
        if request.follows and request.follows in holders:
            samples = range(holders[request.follows] == ranks.rank)
        else:
            samples = range(max(start, 0), min(stop, request.count))
            start, stop = start - request.count, stop - request.count
        if samples:
            rest = request.most_tokens, request.may_be_followed
            groups.append(SampleGroup(request.prompt, request.key, index, samples, *rest))
    return groups


def still_waiting(groups: Sequence[SampleGroup], drawn: Drawn, is_paged: bool) -> deque[SampleGroup]:
    """Over a paged cache, prompts that begin alike go together. Otherwise those of like length do, to spare padding."""
    left = (replace(group, samples=[n for n in group.samples if (group.request, n) not in drawn]) for group in groups)
    parts = [part for group in left for part in group.cut(_MAX_GROUP_SIZE)]
    if not is_paged or not parts:
        return deque(sorted(parts, key=lambda group: -len(group.prompt)))
    prompts = [TokenSequence(group.prompt, np.zeros(len(group.prompt), dtype=bool)) for group in parts]
    order = zip(in_forest_order([[each] for each in prompts]), [0, *shared_lengths(prompts)], strict=True)
    return deque(replace(parts[index], shared=shared) for index, shared in order)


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


class NotFiniteError(Exception):
    """A token was drawn from logits that are not finite."""


class Rows:
    """In the decoder's order. A completion goes into `drawn` as soon as it is known to be finished."""

    def __init__(self, drawn: Drawn, stop_ids: Collection[int], max_new_tokens: int) -> None:
        self._drawn, self._stop_ids, self._max_new_tokens = drawn, list(stop_ids), max_new_tokens
        self.samples: list[tuple[SampleGroup, int]] = []
        # For each row: two words of its seed, its length so far, and the length at which it is cut off.
        self._counts = np.zeros((0, 4), dtype=np.int64)
        # For each row: (2, max_new_tokens), its tokens and their log-probabilities. fp32 holds every id exactly.
        self._values: list[NDArray[np.float32]] = []

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def tokens_left(self) -> int:
        """Until the first is cut off."""
        return int((self._counts[:, 3] - self._counts[:, 2]).min())

    @property
    def longest(self) -> int:
        return int(self._counts[:, 2].max())

    def add(self, groups: Sequence[SampleGroup]) -> None:
        samples = [(group, sample) for group in groups for sample in group.samples]
        self.samples = self.samples + samples
        counts = [
            (*seed_of(group.key, sample), 0, group.most_tokens or self._max_new_tokens) for group, sample in samples
        ]
        self._counts = np.concatenate([self._counts, counts])
        self._values += [np.zeros((2, self._max_new_tokens), dtype=np.float32) for _ in samples]

    def seeds_and_lengths(self, place: torch.device) -> Sequence[Tensor]:
        return upload(np.ascontiguousarray(self._counts[:, :3]), place).split(2, dim=1)

    def extend(self, values: NDArray[np.float32]) -> Indices:
        """Takes (rows, 2, steps), of which what follows a stop token is dropped. Gives the rows that go on."""
        is_stop = np.isin(values[:, 0], self._stop_ids)
        has_stopped = np.asarray(is_stop.any(1))
        taken = np.where(has_stopped, is_stop.argmax(1) + 1, values.shape[2])
        if not np.isfinite(values[:, 1][np.arange(values.shape[2]) < taken[:, None]]).all():
            raise NotFiniteError
        for own, new, start, count in zip(self._values, values, self._counts[:, 2], taken, strict=True):
            own[:, start : start + count] = new[:, :count]
        self._counts[:, 2] += taken
        is_finished = has_stopped | (self._counts[:, 2] == self._counts[:, 3])
        for row in np.flatnonzero(is_finished):
            ids, logprobs = self._values[row][:, : self._counts[row, 2]]
            group, sample = self.samples[row]
            self._drawn[group.request, sample] = Completion(
                ids.astype(np.int32), logprobs.copy(), bool(has_stopped[row])
            )
        going = np.flatnonzero(~is_finished)
        self.keep(going)
        return going

    def keep(self, rows: Indices) -> None:
        self.samples, self._values = [self.samples[row] for row in rows], [self._values[row] for row in rows]
        self._counts = self._counts[rows]
