"""The shape of a method's micro-batches, as far as it is known before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunefork._config import TrainSettings
from tunefork._core.forest import count_nodes
from tunefork._core.sequences import Example, Takes, TokenSequence
from tunefork._data import Dataset
from tunefork._generation.settings import RolloutSettings
from tunefork._objectives.base import BatchItem

_SAMPLED_RECORDS, _LARGE_RECORDS = 8, 32


@dataclass(frozen=True)
class Workload:
    data: Dataset
    settings: TrainSettings
    takes: Takes

    def items(self, example: Example) -> list[BatchItem]:
        """Stand-ins of the right sizes, with every completion as long as it can be."""
        if isinstance(self.settings, RolloutSettings):
            prompt, length = example.sequences[0].ids, self.settings.max_new_tokens
            completed = [np.pad(prompt, (0, length), constant_values=n) for n in range(self.settings.group_size)]
            return [BatchItem([TokenSequence(ids, np.arange(len(ids)) >= len(prompt))]) for ids in completed]
        if self.takes in ("pairs", "whole_pairs"):
            return [BatchItem(example.sequences)]
        return [BatchItem([sequence]) for sequence in example.sequences]

    @property
    def largest_item(self) -> int:
        """The tokens that one micro-batch must be able to take."""
        by_size = (np.argsort(self.data.column(name))[-_LARGE_RECORDS:] for name in ("tokens", "longest"))
        examples = [self.data[row] for row in np.union1d(*by_size).tolist()]
        return max(count_nodes(item.sequences) for example in examples for item in self.items(example))

    @property
    def sample(self) -> Sequence[TokenSequence]:
        """Some sequences, which show how long a prefix the items of a micro-batch share."""
        return [item.sequences[0] for example in self._spread for item in self.items(example)]

    @property
    def text(self) -> np.ndarray:
        """Tokens of real data, for the start-up checks."""
        return np.concatenate([example.sequences[0].ids[-40:] for example in self._spread])

    @property
    def _spread(self) -> list[Example]:
        return [self.data[row] for row in range(0, len(self.data), max(1, len(self.data) // _SAMPLED_RECORDS))]
