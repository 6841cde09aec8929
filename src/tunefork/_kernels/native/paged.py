"""Calling `paged.cpp`."""

from ctypes import Structure, byref, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from tunefork._kernels.attention.paged import PagedAttention
from tunefork._kernels.native.library import SUFFIXES, library

_COUNTS = ("rows", "heads", "key_heads", "size", "value_size", "pages", "width", "window", "threads")
_ARRAYS = ("tables", "lengths", "query", "keys", "values", "output")


class _Problem(Structure):
    _fields_ = (*((name, c_int64) for name in _COUNTS), ("scale", c_double), *((name, c_void_p) for name in _ARRAYS))


class NativePagedAttention(PagedAttention):
    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        (rows, heads, size), (key_heads, pages, _, value_size) = query.shape, values.shape
        tables, lengths = self._layout
        is_alike = query.dtype == keys.dtype == values.dtype and keys.shape == (*values.shape[:3], size)
        if not is_alike or heads % key_heads or rows != len(tables):
            raise ValueError(f"the native attention cannot take queries of {query.shape} and keys of {keys.shape}")
        output = query.new_empty(rows, heads, value_size)
        counts = rows, heads, key_heads, size, value_size, pages, tables.shape[1], window or 0, torch.get_num_threads()
        arrays = [each.contiguous() for each in (tables, lengths, query, keys, values, output)]
        problem = _Problem(*counts, scale, *(each.data_ptr() for each in arrays))
        getattr(library(), f"paged_attention_{SUFFIXES[query.dtype]}")(byref(problem))
        return output
