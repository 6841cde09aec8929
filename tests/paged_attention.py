"""A paged attention kernel against each row's softmax in fp64. As a script, it checks Triton's in the interpreter."""

import sys

import numpy as np
import torch
from forest_attention import LIMITS
from oracles import relative_gap

from tunefork._devices import Cpu, upload
from tunefork._generation.sampling.kv_cache import as_array
from tunefork._kernels.attention.paged import PAGE

# Heads, key heads, their size, and the values' size.
_HEADS = [(9, 3, 64, 64), (2, 2, 8, 8), (7, 1, 80, 40), (4, 2, 192, 128)]
SEEDS = range(12)


def random_tables(random, rows):
    """Most rows begin with some full pages of an earlier row. The others' pages lie anywhere."""
    free, tables, lengths = list(random.permutation(rows * 20) + 1), [], []
    for row in range(rows):
        length, earlier = random.choice([1, PAGE, PAGE + 1, *random.randint(2, 20 * PAGE, 5)]), max(0, row - 1)
        earlier = random.choice([earlier, earlier, random.randint(row + 1)])
        shared = tables[earlier][: min(length, lengths[earlier]) // PAGE] if earlier < row else []
        tables.append(shared + [free.pop() for _ in range(-(-length // PAGE) - len(shared))])
        lengths.append(length)
    return tables, np.array(lengths)


def assert_right(kernel, seed, device, dtype=torch.float32, most_rows=20):
    random, (heads, key_heads, size, value_size) = np.random.RandomState(seed), _HEADS[seed % len(_HEADS)]
    rows, window, scale = random.randint(1, most_rows), (None, 5, 100)[seed % 3], 2 * size**-0.5
    tables, lengths = random_tables(random, rows)
    pool = key_heads, rows * 20 + 1, PAGE
    shapes = (rows, heads, size), (*pool, size), (*pool, value_size)
    query, keys, values = (torch.from_numpy(random.randn(*shape)).to(dtype) for shape in shapes)
    layout = kernel.lay_out(as_array(tables), lengths, device, is_static=seed % 2 == 1)
    attention = kernel([upload(each, device.torch) for each in layout], device)
    found = attention(*(each.to(device.torch) for each in (query, keys, values)), scale, window).cpu().double()
    for row, (table, length) in enumerate(zip(tables, lengths, strict=True)):
        key, value = (
            each[:, table].flatten(1, 2)[:, :length][:, -(window or length) :].repeat_interleave(heads // key_heads, 0)
            for each in (keys.double(), values.double())
        )
        expected = (query[row, :, None].double() @ key.mT * scale).softmax(2) @ value
        assert relative_gap(found[row], expected[:, 0]) < LIMITS[dtype], (seed, row, dtype)


if __name__ == "__main__":
    from tunefork._kernels.attention.triton_paged import TritonPagedAttention

    for each in SEEDS[:6]:
        assert_right(TritonPagedAttention, each, Cpu(), getattr(torch, sys.argv[1]), most_rows=5)
