"""Print the best matrix-product rate of a device as JSON, over several shapes and every kernel that torch has."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# (tokens, inputs, outputs), by rising cost. Only a fast device gets to the large ones.
_SHAPES = [(512, 512, 1536), (1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 4096), (8192, 8192, 8192)]
_SAMPLES = 5
_SAMPLE_SECONDS = 0.04

Product = Callable[[], torch.Tensor]


def _kernels(x: torch.Tensor, weight: torch.Tensor) -> dict[str, Product]:
    kernels: dict[str, Product] = {"torch.mm": partial(torch.mm, x, weight.T, out=x.new_empty(len(x), len(weight)))}
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # In fp32 torch.mm goes to MKL, which on AMD processors is far slower than oneDNN.
        linear = torch.ops.mkldnn._linear_pointwise
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        kernels["oneDNN"] = partial(linear, x, weight, None, "none", [], "")
        kernels["oneDNN with packed weights"] = partial(linear, x, packed, None, "none", [], "")
    return kernels


def _seconds_each(product: Product, calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        result = product()
    result[0, 0].item()  # Waits for the device.
    return (time.perf_counter() - started) / calls


def _best_seconds(product: Product) -> float:
    _seconds_each(product, 1)  # The first call builds or picks the kernel.
    calls = max(1, round(_SAMPLE_SECONDS / _seconds_each(product, 1)))
    return min(_seconds_each(product, calls) for _ in range(_SAMPLES))


def best_rate(device: str, precision: str) -> dict[str, object]:
    rates = []
    for tokens, inputs, outputs in _SHAPES:
        x, weight = (torch.randn(rows, inputs).to(device, _DTYPES[precision]) for rows in (tokens, outputs))
        seconds = {name: _best_seconds(product) for name, product in _kernels(x, weight).items()}
        kernel = min(seconds, key=seconds.__getitem__)
        rates.append((2 * tokens * inputs * outputs / seconds[kernel], f"{kernel}, {tokens} x {inputs} x {outputs}"))
        if seconds[kernel] > _SAMPLE_SECONDS / 2:
            break
    rate, how = max(rates)
    return {"flops_per_second": rate, "how": how}


if __name__ == "__main__":
    print(json.dumps(best_rate(*sys.argv[1:])))
