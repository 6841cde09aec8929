"""Timing the named phases of a step on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

from tunefork._devices import Capability, Cpu, Device, choose_device


class Tracer:
    """Times phases by device events where they work, which makes nothing wait, and by the host's clock elsewhere.

    tracer = Tracer("auto")
    with tracer.phase("forward"):
        ...
    print(tracer.collect())
    """

    def __init__(self, device: str | torch.device | Device = "auto") -> None:
        self._device = device if isinstance(device, Device) else choose_device(str(device)).value
        self._has_events = not self._device.lacks(Capability.EVENT_TIMING)
        self._host = Cpu()
        self._open: list[str] = []
        self.reset()

    def reset(self) -> None:
        """Forget what has been timed, and start the clock again."""
        self._closed: list[tuple[str, Any, Any]] = []
        self._since = perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A phase inside another is called `outer/inner`, and its time counts in both."""
        self._open.append(name)
        start = self._mark()
        try:
            with torch.profiler.record_function(name):
                yield
        finally:
            self._closed.append(("/".join(self._open), start, self._mark()))
            self._open.pop()

    def collect(self, flops: float | None = None, peak_flops: float | None = None) -> dict[str, Any]:
        """Wait for the device, and give the metrics since the last call. One that is not known is absent.

        `flops` is the work that was done, and `peak_flops` the most that the device can do in a second.
        """
        self._device.synchronize()
        seconds = perf_counter() - self._since
        phases: dict[str, float] = {}
        for name, start, end in self._closed:
            phases[name] = phases.get(name, 0) + (start.elapsed_time(end) / 1000 if self._has_events else end - start)
        self.reset()
        metrics = {
            "seconds": seconds,
            "phases": phases,
            "peak_memory_bytes": self._device.peak_memory(),
            "peak_host_memory_bytes": self._host.peak_memory(),
            "flops_per_second": flops and flops / seconds,
            "utilisation": flops and peak_flops and flops / seconds / peak_flops,
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def _mark(self) -> Any:
        if self._has_events:
            return self._device.record_event()
        # Otherwise the clock would time the queueing of the work, not the work.
        self._device.synchronize()
        return perf_counter()
