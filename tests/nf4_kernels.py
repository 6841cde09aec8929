"""An NF4 kernel beside the portable unpacking and products in float64.

As a script it checks the Triton kernels, for which `TRITON_INTERPRET=1` must be set before Triton is imported.
"""

import sys

import torch

from tunefork._kernels.nf4 import Packed, rounded_as_nf4


def random(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_unpacks(kernel, dtype):
    for shape in [(1, 3), (7, 33), (36, 48), (3, 130, 192)]:
        weight = random(dtype, *shape)
        found = Packed.of(weight).values(dtype, kernel)
        assert found.dtype == dtype
        assert torch.equal(found, rounded_as_nf4(weight))


def assert_multiplies(kernel, dtype):
    """The sizes are below, at and above those of the kernels' tiles. No `counts` stands for a single matrix."""
    for rows, out, width, counts in [
        (1, 1, 64, None),
        (16, 32, 256, None),
        (19, 211, 320, None),
        (27, 37, 576, [0, 21, 0, 0, 1, 5, 0]),
        (3, 64, 128, [2, 1]),
    ]:
        weight, x = random(dtype, len(counts or [rows]), out, width), random(dtype, width, rows).T
        pairs = zip(x.double().split(counts or rows), rounded_as_nf4(weight).double(), strict=True)
        expected = torch.cat([own @ matrix.T for own, matrix in pairs])
        ends = torch.tensor(counts).cumsum(0).int() if counts else None
        found = kernel.few_rows_product(x, Packed.of(weight if counts else weight[0]).mT, ends)
        torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-4)


if __name__ == "__main__":
    from tunefork._kernels.nf4_triton import KERNEL

    for name in sys.argv[1:]:
        assert_unpacks(KERNEL, getattr(torch, name))
        assert_multiplies(KERNEL, getattr(torch, name))
