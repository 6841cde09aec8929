"""The shape of a method's micro-batches, as far as it is known before the first step."""

from dataclasses import dataclass
from statistics import median_low

import numpy as np

from tunefork._config import TrainSettings
from tunefork._core.forest import count_nodes, shared_lengths
from tunefork._core.sequences import Example, Takes, TokenSequence, without_images
from tunefork._data import Dataset
from tunefork._models.flops import FlopCounter
from tunefork._models.memory.plan import Demand
from tunefork._models.policy import Policy
from tunefork._objectives.base import BatchItem, sequences_of
from tunefork._training.schedule import Schedule

_SAMPLED_RECORDS, _LARGE_RECORDS = 8, 32
# Of a node, in a folded micro-batch.
_MAX_COPIES = 8


@dataclass(frozen=True)
class Workload:
    data: Dataset
    settings: TrainSettings
    takes: Takes

    def items(self, example: Example) -> list[BatchItem]:
        """Stand-ins of the right sizes, with every completion as long as it can be."""
        if length := self.settings.new_tokens:
            prompt, count = example.sequences[0].ids, self.settings.completions_per_prompt
            completed = [np.pad(prompt, (0, length), constant_values=n) for n in range(count)]
            return [BatchItem([TokenSequence(ids, np.arange(len(ids)) >= len(prompt))]) for ids in completed]
        if self.takes in ("pairs", "whole_pairs"):
            return [BatchItem(example.sequences)]
        return [BatchItem([sequence]) for sequence in example.sequences]

    def demand(self, policy: Policy) -> Demand:
        by_size = (np.argsort(self.data.column(name))[-_LARGE_RECORDS:] for name in ("tokens", "longest"))
        examples = [self.data[row] for row in np.union1d(*by_size).tolist()]
        longest = max(policy.held_tokens(item.sequences) for example in examples for item in self.items(example))
        items = [item for example in self._spread for item in self.items(example)]
        # A prefix that most records share must not use up the budget, or each of them would go alone.
        busy = policy.device.saturating_tokens + median_low(
            shared_lengths([item.sequences[0] for item in items]) or [0]
        )
        sample = sequences_of(items)
        return Demand(longest, round(busy * min(_MAX_COPIES, policy.held_tokens(sample) / count_nodes(sample))))

    def rough_seconds(self, policy: Policy) -> float:
        """How long one device would take for the whole run. It reads no clock, so that it is the same each time."""
        steps, sample = Schedule(self.settings, len(self.data)).steps, self._spread
        count_flops = FlopCounter(policy)
        flops = sum(count_flops(sequences_of(self.items(example))) for example in sample) / len(sample)
        return steps * flops * min(self.settings.batch_size, len(self.data)) / policy.device.typical_flops

    @property
    def text(self) -> np.ndarray:
        """Tokens of real data, for the start-up checks."""
        return np.concatenate([without_images(example.sequences[0].ids)[-40:] for example in self._spread])

    @property
    def _spread(self) -> list[Example]:
        return [self.data[row] for row in range(0, len(self.data), max(1, len(self.data) // _SAMPLED_RECORDS))]
