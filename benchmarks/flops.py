"""The useful floating-point operations of a training run: those of the matrix products that it cannot avoid.

A weight costs 2 for a token on the way forward, 2 for the gradient of its input, and 2 more if it is trained itself.
With c = 4 under an adapter and c = 6 without:

    computed tokens * (c * layer weights + 6 * adapter weights)
    + trained tokens * c * head weights
    + 12 * attention width * visible (query, key) pairs, in each attention layer

Padding, recomputation, masked pairs and the shared tokens that were skipped earn nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

FORMULA = (
    "computed tokens x (c x layer weights + 6 x adapter weights) + trained tokens x c x head weights"
    " + 12 x attention width x visible pairs in each layer; c is 4 with an adapter and 6 without"
)


@dataclass(frozen=True)
class ModelShape:
    layer_weights: int
    """Those that one token meets in a matrix product, outside the head."""
    adapter_weights: int
    head_weights: int
    attention_width: int
    """Query heads times their size."""
    windows: list[int | None]
    """For each attention layer, its sliding window."""


def keys_in_sight(sequences: Iterable[Sequence[int]]) -> list[int]:
    """How many tokens each token of one step attends to. A prefix that sequences share is counted once."""
    root: dict = {}
    counts = []
    for ids in sequences:
        node = root
        for depth, token in enumerate(ids, 1):
            if token not in node:
                counts.append(depth)
            node = node.setdefault(token, {})
    return counts


def useful_flops(shape: ModelShape, computed_tokens: int, trained_tokens: int, keys: Sequence[int]) -> int:
    per_weight = 4 if shape.adapter_weights else 6
    layers = computed_tokens * (per_weight * shape.layer_weights + 6 * shape.adapter_weights)
    head = trained_tokens * per_weight * shape.head_weights
    pairs = sum(min(count, window or count) for window in shape.windows for count in keys)
    return layers + head + 12 * shape.attention_width * pairs
