"""Attention over seeded random forests, beside plain attention on each sequence alone.

As a script it checks the Triton kernel, for which `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import sys

import numpy as np
import torch
from oracles import relative_gap, sequence

from tunefork._core.forest import build_forest
from tunefork._devices import Cpu

LIMITS = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# Query heads, key heads and their size.
_HEADS = [(4, 2, 16), (2, 2, 32), (3, 1, 24)]
_WINDOWS = [None, 1, 7, 70]
SEEDS = range(len(_HEADS) * len(_WINDOWS))


def random_forest(seed):
    """Each sequence begins with some of an earlier one: none of it, a part, or all."""
    random, sequences = np.random.default_rng(seed), [[]]
    for _ in range(random.integers(1, 8)):
        parent = sequences[random.integers(len(sequences))]
        prefix = parent[: random.choice([0, random.integers(len(parent) + 1), len(parent)])]
        sequences.append([*prefix, *random.integers(0, 1000, random.choice([1, 5, 40, 150]))])
    return build_forest([sequence(ids) for ids in sequences[1:]])


def path_by_path(forest, states, scale, window):
    query, key, value = states
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    by_node = {}
    for path in forest.paths:
        behind = torch.arange(len(path))[:, None] - torch.arange(len(path))
        scores = query[0, :, path] @ key[0, :, path].mT * scale
        weights = scores.masked_fill((behind < 0) | (behind >= (window or len(path))), -torch.inf).softmax(2)
        by_node |= dict(zip(path, (weights @ value[0, :, path]).unbind(1), strict=True))
    return torch.stack([by_node[node] for node in range(len(forest))])[None]


def assert_right(kernel, seed, device, dtype=torch.float32, backward=True):
    forest, window, scale = random_forest(seed), _WINDOWS[seed % len(_WINDOWS)], 0.3
    (heads, key_heads, size), generator = _HEADS[seed % len(_HEADS)], torch.Generator().manual_seed(seed)
    *states, incoming = (
        torch.randn(1, count, len(forest), size, generator=generator).to(dtype)
        for count in (heads, key_heads, key_heads, heads)
    )

    def results(attend, inputs):
        output = attend(*(each.requires_grad_(backward) for each in inputs))
        grads = torch.autograd.grad(output, inputs, incoming.transpose(1, 2).to(output)) if backward else ()
        return torch.cat([each.detach().cpu().double().flatten() for each in (output, *grads)]), output.shape

    attention = kernel(forest, device, device.attention_span)
    found, shape = results(lambda *own: attention(*own, scale, window), [each.to(device.torch) for each in states])
    expected, _ = results(lambda *own: path_by_path(forest, own, scale, window), [each.double() for each in states])
    assert shape == (1, len(forest), heads, size)
    assert relative_gap(found, expected) < LIMITS[dtype], (seed, dtype)


if __name__ == "__main__":
    from tunefork._kernels.attention.triton_forest import TritonAttention

    for each in sys.argv[2:]:
        assert_right(TritonAttention, int(each), Cpu(), getattr(torch, sys.argv[1]))
