"""Calling `attention.cpp`."""

import math
from ctypes import Structure, byref, c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunefork._kernels.attention.base import ForestAttention
from tunefork._kernels.native.library import SUFFIXES, library

# As in attention.cpp.
_ROWS, _TILE, _SIZE_UNIT, _MAX_SIZE = 64, 16, 32, 512
_COUNTS = ("nodes", "padded_nodes", "heads", "key_heads", "size", "window", "parts", "threads")
_ARRAYS = (
    *("end", "positions", "query", "key", "value", "output_grad"),
    *("output", "query_grad", "key_grad", "value_grad", "totals", "by_head", "sums"),
)


class _Problem(Structure):
    _fields_ = (*((name, c_int64) for name in _COUNTS), ("scale", c_double), *((name, c_void_p) for name in _ARRAYS))


class _Layout(NamedTuple):
    end: Tensor
    positions: Tensor
    window: int


class NativeAttention(ForestAttention):
    def _lay_out(self, window: int | None, dtype: torch.dtype) -> _Layout:
        if dtype not in SUFFIXES:
            raise TypeError(f"the native attention takes bf16 or fp32, and not {dtype}")
        forest = self._forest
        padded = (np.pad(each, (0, -len(forest) % _TILE)).astype(np.int32) for each in (forest.end, forest.positions))
        end, positions = map(torch.from_numpy, padded)
        return _Layout(end, positions, min(window or 0, len(forest)))

    def _attend(self, layout: _Layout, scale: float, *states: Tensor) -> Tensor:
        query, key, value = states
        size = -(-max(query.shape[2], value.shape[2]) // _SIZE_UNIT) * _SIZE_UNIT
        is_whole = len(query) == len(key) == len(value) == len(self._forest) and key.shape[1] == value.shape[1]
        if size > _MAX_SIZE or not is_whole or query.shape[1] % key.shape[1]:
            raise ValueError(f"the native attention cannot take states of {[tuple(each.shape) for each in states]}")
        padded = (
            each.contiguous() if each.shape[2] == size else functional.pad(each, (0, size - each.shape[2])).contiguous()
            for each in states
        )
        output = _Attention.apply(layout, scale, *padded)
        return output if value.shape[2] == size else output[..., : value.shape[2]].contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (nodes, heads, _), key_heads = query.shape, key.shape[1]
        output = torch.empty_like(query)
        totals = query.new_empty(key_heads, -(-nodes * heads // key_heads // _ROWS), _ROWS, dtype=torch.float32)
        _call("attention_forward", layout, scale, 0, query=query, key=key, value=value, output=output, totals=totals)
        ctx.layout, ctx.scale = layout, scale
        ctx.save_for_backward(query, key, value, output, totals)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(("query", "key", "value", "output", "totals"), ctx.saved_tensors, strict=True))
        grads = {f"{name}_grad": torch.empty_like(saved[name]) for name in ("query", "key", "value")}
        (_, key_heads, size), threads = saved["key"].shape, torch.get_num_threads()
        # Enough to occupy the threads evenly. Each part takes memory for its own sums.
        parts = min(threads // math.gcd(threads, key_heads), -(-2 * threads // key_heads), saved["totals"].shape[1])
        sums = grad.new_empty(key_heads, parts, 2, len(ctx.layout.end), size, dtype=torch.float32)
        arrays = {**saved, **grads, "output_grad": grad.contiguous(), "sums": sums}
        _call("attention_backward", ctx.layout, ctx.scale, parts, **arrays)
        return None, None, *grads.values()


def _call(name: str, layout: _Layout, scale: float, parts: int, **arrays: Tensor) -> None:
    (nodes, heads, size), key = arrays["query"].shape, arrays["key"]
    by_head = key.new_empty(3, key.shape[1], len(layout.end), size)
    arrays |= {"end": layout.end, "positions": layout.positions, "by_head": by_head}
    counts = nodes, len(layout.end), heads, key.shape[1], size, layout.window, parts, torch.get_num_threads()
    problem = _Problem(*counts, scale, **{field: each.data_ptr() for field, each in arrays.items()})
    getattr(library(), f"{name}_{SUFFIXES[key.dtype]}")(byref(problem))
