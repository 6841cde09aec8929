"""The samples that a decoder is working on: their noise, what they have drawn, and when each is finished."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._core.forest import Indices
from tunefork._core.sequences import Completion
from tunefork._devices import upload
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.gumbel import seed_of

# Completions by the request's index and the sample's number.
Drawn = dict[tuple[int, int], Completion]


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
        self.samples, self._values = [self.samples[row] for row in going], [self._values[row] for row in going]
        self._counts = self._counts[going]
        return going
