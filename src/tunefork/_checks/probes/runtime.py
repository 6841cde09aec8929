"""Probes of what surrounds the arithmetic: copies, number formats, clocks and memory readings."""

from time import perf_counter

import torch
from torch import Tensor

from tunefork._checks.probes.trial import Trial, on_host
from tunefork._devices import Capability, Cpu

_BLOCK_BYTES = 2**25
_TRIES = 16


def copies(trial: Trial) -> None:
    values = trial.random(100, 33)
    trial.require(on_host(trial.place(values)).equal(values), "a tensor changed on its way to the device and back")


def non_blocking_copies(trial: Trial) -> None:
    # Each source is freed at once, and the next one is likely to get its memory.
    dtype, device = trial.precision.dtype, trial.device.torch
    placed = [torch.full((2**14,), number, dtype=dtype).to(device, non_blocking=True) for number in range(32)]
    trial.device.synchronize()
    intact = all((on_host(copy) == number).all() for number, copy in enumerate(placed))
    trial.require(intact, "a non_blocking copy read its source after that was freed")


def autocast(trial: Trial) -> None:
    square = trial.random(64, 64)
    placed = square.to(trial.device.torch)
    with trial.precision.autocast(trial.device):
        product = placed @ placed
    trial.require(product.dtype == trial.precision.dtype, f"a product under autocast is {product.dtype}")
    trial.compare("a product under autocast", product, square @ square)


def overflow(trial: Trial) -> None:
    """A step is skipped, and a loss scale lowered, only if what went wrong shows as infinity or NaN."""
    power = 12.0 if trial.precision.name == "fp16" else 100.0
    huge = trial.place(torch.full((8,), power)).exp()
    trial.require(on_host(huge).isinf().all(), f"exp({power:.0f}) is not infinite")
    trial.require(on_host(huge - huge).isnan().all(), "infinity less infinity is not NaN")


def float64(trial: Trial) -> None:
    trial.need(Capability.FLOAT64)
    one = trial.place(torch.ones(8)).double()
    trial.require((((one + 2.0**-40) - one).cpu() == 2.0**-40).all(), "float64 has no more digits than float32")


def event_timing(trial: Trial) -> None:
    trial.need(Capability.EVENT_TIMING)
    square = trial.place(trial.random(256, 256))
    start, end = (torch.Event(trial.device.torch, enable_timing=True) for _ in range(2))
    trial.device.synchronize()
    began = perf_counter()
    start.record()
    for _ in range(8):
        trial.device.linear(square, square)
    end.record()
    end.synchronize()
    by_events, by_host = start.elapsed_time(end), (perf_counter() - began) * 1000
    # The host's span holds the events' span. The slack is for a coarse clock.
    trial.require(0 < by_events <= by_host * 1.1 + 1, f"events measured {by_events:.3f} ms within {by_host:.3f} ms")


def free_memory(trial: Trial) -> None:
    trial.need(Capability.FREE_MEMORY)
    free, total = trial.device.free_memory() or 0, trial.device.total_memory()
    trial.require(0 < free <= (total or free), f"{free:,} bytes are said to be free, of {total}")
    # The host's reading is the whole machine's, and the C library reuses memory without telling it.
    if not isinstance(trial.device, Cpu):
        taken = _TRIES * _BLOCK_BYTES
        trial.require(_free_memory_falls(trial), f"free memory does not fall when {taken:,} bytes are taken")


def peak_memory(trial: Trial) -> None:
    trial.need(Capability.PEAK_MEMORY)
    block = _take_block(trial)
    peak = trial.device.peak_memory() or 0
    trial.require(peak >= block.nbytes, f"the peak is said to be {peak:,} bytes while {block.nbytes:,} are held")


def _free_memory_falls(trial: Trial) -> bool:
    """Other processes move the reading too, so one fall in several tries is enough."""
    # A caching allocator may have room that it cannot give back. Unless the blocks are held, each try reuses it.
    held = []
    for _ in range(_TRIES):
        before = trial.device.free_memory() or 0
        held.append(_take_block(trial))
        if before - (trial.device.free_memory() or 0) >= _BLOCK_BYTES // 4:
            return True
    return False


def _take_block(trial: Trial) -> Tensor:
    block = torch.ones(_BLOCK_BYTES // 4, device=trial.device.torch)
    trial.device.synchronize()
    return block
