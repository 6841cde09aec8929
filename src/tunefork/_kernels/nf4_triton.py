"""NF4 in Triton: unpacking in one pass, and a product that unpacks each tile of the weight as it multiplies.

Neither uses atomics or waits for the host, so both give the same bits every time, and can be captured in a graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tunefork._kernels.nf4 import BLOCK, Nf4Kernel, Packed, levels_on

# With more stages, the compiler copies each looked-up level through shared memory on its own.
LAUNCH = {"num_warps": 4, "num_stages": 1}
_BLOCK = tl.constexpr(BLOCK)
# The blocks that one program unpacks.
_BLOCKS = tl.constexpr(32)
# A tile of the product's result. 16 rows are the fewest that `tl.dot` takes. Narrow tiles make more programs.
_ROWS, _COLUMNS = tl.constexpr(16), tl.constexpr(32)
# Of one row of the weight in one step of the product, once unpacked. So a tile takes 16 KB in any dtype.
_STEP_BYTES = 512


@triton.jit
def _unpacked(
    codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, blocks: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """In fp32, a row of 64 weights for each index in `blocks`. Those that are not `inside` are zeros."""
    places = blocks[:, None] * (_BLOCK // 2) + tl.arange(0, _BLOCK // 2)[None, :]
    pairs = tl.load(codes + places, mask=inside[:, None], other=0).to(tl.int32)
    values = tl.interleave(tl.load(levels + (pairs >> 4)), tl.load(levels + (pairs & 15)))
    return values * tl.load(scales + blocks, mask=inside, other=0.0)[:, None]


@triton.jit
def unpack_kernel(codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, output: tl.tensor, count: tl.tensor) -> None:
    blocks = tl.program_id(0).to(tl.int64) * _BLOCKS + tl.arange(0, _BLOCKS)
    values = _unpacked(codes, scales, levels, blocks, blocks < count).to(output.dtype.element_ty)
    places = blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    tl.store(output + places, values, mask=(blocks < count)[:, None])


@triton.jit(do_not_specialize=["count"])
def product_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    x: tl.tensor,
    output: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    STEP: tl.constexpr,
    IS_STACK: tl.constexpr,
) -> None:
    """A program gives some columns of the result for all the rows of one matrix. With no rows it reads no weight."""
    matrix, first_column = tl.program_id(1), tl.program_id(0) * _COLUMNS
    start, end = tl.zeros_like(count), count
    if IS_STACK:
        start, end = tl.load(ends + matrix - 1, mask=matrix > 0, other=0), tl.load(ends + matrix)
    columns = first_column + tl.arange(0, _COLUMNS)
    # For each block of a step's tile of the weight: its column of the result, and where it begins in the step.
    tile = tl.arange(0, _COLUMNS * STEP // _BLOCK)
    tile_columns, tile_offsets = first_column + tile // (STEP // _BLOCK), tile % (STEP // _BLOCK) * _BLOCK
    first_blocks = (matrix.to(tl.int64) * OUT + tile_columns) * (IN // _BLOCK) + tile_offsets // _BLOCK
    while start < end:
        rows = (start + tl.arange(0, _ROWS)).to(tl.int64)
        total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
        for at in range(0, IN, STEP):
            inner = at + tl.arange(0, STEP)
            inside = (rows < end)[:, None] & (inner < IN)[None, :]
            inputs = tl.load(x + rows[:, None] * IN + inner[None, :], mask=inside, other=0.0)
            has_block = (tile_columns < OUT) & (at + tile_offsets < IN)
            weights = _unpacked(codes, scales, levels, first_blocks + at // _BLOCK, has_block).to(inputs.dtype)
            total = tl.dot(inputs, tl.trans(tl.reshape(weights, (_COLUMNS, STEP))), total, input_precision="ieee")
        inside = (rows < end)[:, None] & (columns < OUT)[None, :]
        tl.store(output + rows[:, None] * OUT + columns[None, :], total, mask=inside)
        start += _ROWS


def constants(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, int]:
    return {"OUT": shape[-2], "IN": shape[-1], "STEP": _STEP_BYTES // dtype.itemsize, "IS_STACK": len(shape) == 3}


def _operands(packed: Packed) -> tuple[Tensor, Tensor, Tensor]:
    return packed.codes, packed.scales, levels_on(packed.codes.device)


def _unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
    blocks = packed.scales.new_empty(len(packed.scales), BLOCK, dtype=dtype)
    unpack_kernel[(triton.cdiv(len(blocks), _BLOCKS.value),)](*_operands(packed), blocks, len(blocks), **LAUNCH)
    return blocks


def _product(x: Tensor, packed: Packed, ends: Tensor | None) -> Tensor:
    output = x.new_empty(len(x), packed.shape[-2], dtype=torch.float32)
    grid = triton.cdiv(packed.shape[-2], _COLUMNS.value), 1 if ends is None else len(ends)
    sizes = constants(packed.shape, x.dtype)
    product_kernel[grid](*_operands(packed), x.contiguous(), output, ends, len(x), **sizes, **LAUNCH)
    return output


# The product unpacks the weight again for every 16 rows.
KERNEL = Nf4Kernel(_unpack, _product, max_rows=32)
