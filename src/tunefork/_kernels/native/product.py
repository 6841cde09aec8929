"""Calling `product.cpp`."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from tunefork._devices import Device
from tunefork._kernels import product as reference
from tunefork._kernels.native.library import SUFFIXES, library
from tunefork._kernels.product import Term


class _Term(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("left", "right")),
        *((name, c_int64) for name in ("depth", "left_step", "column_step", "depth_step")),
    )


class _Sum(Structure):
    _fields_ = (
        ("terms", POINTER(_Term)),
        *((name, c_void_p) for name in ("bias", "output")),
        *((name, c_int64) for name in ("term_count", "rows", "columns", "threads")),
        ("scale", c_double),
    )


def product(device: Device, terms: Sequence[Term], scale: float = 1, bias: Tensor | None = None) -> Tensor:
    x, weight = terms[0]
    if x.dtype not in SUFFIXES or not all(_is_readable(each, x.dtype) for term in terms for each in term):
        return reference.product(device, terms, scale, bias)
    if len(terms) == 1 and bias is None and x.stride(1) != 1 and x.numel() > weight.numel():
        # The left operand has to be copied unless its rows are contiguous, so the smaller one takes that place.
        return _product([(weight, x)], scale, None).T
    return _product(terms, scale, bias)


def _is_readable(x: Tensor, dtype: torch.dtype) -> bool:
    return x.dtype == dtype and not x.is_mkldnn and x.ndim == 2 and 1 in x.stride() and x.numel() > 0


def _product(terms: Sequence[Term], scale: float, bias: Tensor | None) -> Tensor:
    terms = [(x if x.stride(1) == 1 else x.contiguous(), weight) for x, weight in terms]
    rows, columns = terms[0][0].shape[0], terms[0][1].shape[0]
    passed = (_Term * len(terms))()
    for index, (x, weight) in enumerate(terms):
        depth = x.shape[1]
        if x.shape[0] != rows or weight.shape != (columns, depth):
            raise ValueError(f"{tuple(x.shape)} times {tuple(weight.T.shape)} is no term of a {rows} by {columns} sum")
        passed[index] = _Term(x.data_ptr(), weight.data_ptr(), depth, x.stride(0), *weight.stride())
    bias = None if bias is None else bias.expand(columns).float().contiguous()
    output = terms[0][0].new_empty(rows, columns)
    pointers = passed, None if bias is None else bias.data_ptr(), output.data_ptr()
    run = getattr(library(), f"product_{SUFFIXES[output.dtype]}")
    run(byref(_Sum(*pointers, len(terms), rows, columns, torch.get_num_threads(), scale)))
    return output
