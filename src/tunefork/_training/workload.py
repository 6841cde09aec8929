"""The shape of a method's micro-batches, as far as it is known before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low

import numpy as np

from tunefork._config import TrainSettings
from tunefork._core.forest import count_nodes, node_positions, shared_lengths
from tunefork._core.sequences import Example, Takes, TokenSequence, without_images
from tunefork._data import Dataset
from tunefork._kernels.candidates import Widths
from tunefork._kernels.trials import Tree
from tunefork._models.memory.plan import Demand
from tunefork._models.policy import Policy
from tunefork._objectives.base import BatchItem, sequences_of
from tunefork._training.schedule import Schedule

_SAMPLED_RECORDS, _LARGE_RECORDS = 8, 32
# Of a node, in a folded micro-batch.
_MAX_COPIES = 8
# Of the average step's tokens, and of those that keep the device busy.
_LONG_STEP, _MOST_FOR_ONE_STEP = 1.25, 3


def tokens_held_for(nodes: int, policy: Policy, sample: Sequence[TokenSequence]) -> int:
    """The budget of a micro-batch that is to compute so many `nodes`, of sequences like the `sample`."""
    copies = policy.held_tokens(sample) / count_nodes(sample) if policy.shares_prefixes else 1
    return round(nodes * min(_MAX_COPIES, copies))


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
        busy = policy.device.saturating_tokens * policy.context.size + median_low(
            shared_lengths([item.sequences[0] for item in items]) or [0]
        )
        sample = sequences_of(items)
        if not policy.shares_prefixes:
            busy = policy.device.saturating_tokens
        if self.takes == "queries":  # A step that is one micro-batch is embedded only once.
            step = round(_LONG_STEP * self.data.column("tokens").mean() * self.settings.batch_size)
            return Demand(longest, max(busy, min(step, _MOST_FOR_ONE_STEP * busy)))
        return Demand(longest, tokens_held_for(busy, policy, sample))

    def rough_flops(self, widths: Widths, layers: int) -> float:
        """Of the whole run, from the model's shape alone. It only tells a long run from a short one."""
        inner = widths.experts_per_token * widths.expert_intermediate or widths.intermediate
        layer = widths.hidden * (2 * (widths.heads + widths.key_heads) * widths.head_size + 3 * inner)
        per_weight = 6 if self.settings.adapter == "none" else 4

        def flops_of(sequences: list[TokenSequence]) -> float:
            keys, targets = node_positions(sequences) + 1, sum(each.target_count for each in sequences)
            products = layers * layer * len(keys) + widths.vocabulary * widths.hidden * targets
            return per_weight * products + 12 * layers * widths.heads * widths.head_size * int(keys.sum())

        per_record = fmean(flops_of(sequences_of(self.items(example))) for example in self._spread)
        steps = Schedule(self.settings, len(self.data)).steps
        return steps * min(self.settings.batch_size, len(self.data)) * per_record

    @property
    def typical_tree(self) -> Tree:
        """Of the record that the average token is in, since long records take most of attention's time."""
        lengths = self.data.column("longest").astype(float) + self.settings.new_tokens
        row = np.abs(lengths - np.average(lengths, weights=lengths)).argmin()
        sequences = sequences_of(self.items(self.data[int(row)]))
        prefix = (sum(map(len, sequences)) - count_nodes(sequences)) // max(1, len(sequences) - 1)
        return Tree(prefix, max(1, max(map(len, sequences)) - prefix), len(sequences))

    @property
    def text(self) -> np.ndarray:
        """Tokens of real data, for the start-up checks."""
        return np.concatenate([without_images(example.sequences[0].ids)[-40:] for example in self._spread])

    @property
    def _spread(self) -> list[Example]:
        return [self.data[row] for row in range(0, len(self.data), max(1, len(self.data) // _SAMPLED_RECORDS))]
