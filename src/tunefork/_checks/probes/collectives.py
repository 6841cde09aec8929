"""Probes of the collectives that training uses, against known values. Every rank runs them, in the same order."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Timer
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tunefork._checks.probes.catalogue import PRECISIONS
from tunefork._checks.probes.trial import on_host
from tunefork._checks.supervisor import SECONDS_FOR_A_PROBE, Result, Task
from tunefork._core.terminal import say
from tunefork._devices import Capability, Device, Precision, choose_device
from tunefork._distributed.ranks import Ranks, join_ranks, local_rank

# Elements from each rank. Backends choose an algorithm by size, and known faults show at only some.
_SIZES = (1, 33, 1024, 2**20 + 1)
# Their earlier names are deprecated from torch 2.13 on.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


@dataclass(frozen=True)
class _Case:
    """One collective's inputs at one size. Any rank can work out those of another."""

    device: Device
    ranks: Ranks
    dtype: torch.dtype
    size: int

    def values(self, rank: int, part: int = 0) -> Tensor:
        """Whole numbers so small that their sum over the ranks is exact in the dtype, in any order."""
        largest = max(1, int(2 / torch.finfo(self.dtype).eps) // self.ranks.size)
        generator = torch.Generator().manual_seed(rank * self.ranks.size + part)
        return torch.randint(1, largest + 1, (self.size,), generator=generator).float()

    def of_all(self, part: int = 0) -> Tensor:
        return torch.stack([self.values(rank, part) for rank in range(self.ranks.size)])

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype).to(self.device.torch)

    def own(self) -> Tensor:
        return self.place(self.values(self.ranks.rank))


def _all_reduce(case: _Case) -> tuple[Tensor, Tensor]:
    return case.ranks.all_reduce_sum(case.own()), case.of_all().sum(0)


def _async_all_reduce(case: _Case) -> tuple[Tensor, Tensor]:
    (found,) = dist.all_reduce(case.own(), async_op=True).get_future().wait()
    return found, case.of_all().sum(0)


def _broadcast(case: _Case) -> tuple[Tensor, Tensor]:
    return case.ranks.broadcast(case.own()), case.values(0)


def _all_gather(case: _Case) -> tuple[Tensor, Tensor]:
    found = case.place(torch.zeros(case.ranks.size * case.size))
    getattr(dist, _ALL_GATHER)(found, case.own())
    return found, case.of_all().flatten()


def _reduce_scatter(case: _Case) -> tuple[Tensor, Tensor]:
    found = case.place(torch.zeros(case.size))
    parts = [case.values(case.ranks.rank, part) for part in range(case.ranks.size)]
    getattr(dist, _REDUCE_SCATTER)(found, case.place(torch.cat(parts)))
    return found, case.of_all(part=case.ranks.rank).sum(0)


def _host_maximum(case: _Case) -> tuple[Tensor, Tensor]:
    found = case.ranks.all_reduce_max(case.values(case.ranks.rank).long().tolist())
    return torch.tensor(found), case.of_all().amax(0)


# Each gives what this rank received, and what it should have.
_ON_DEVICE: dict[str, Callable[[_Case], tuple[Tensor, Tensor]]] = {
    "all-reduce": _all_reduce,
    "async all-reduce": _async_all_reduce,
    "broadcast": _broadcast,
    "all-gather": _all_gather,
    "reduce-scatter": _reduce_scatter,
}
_ON_HOST = {"host maximum": _host_maximum}


def check_collectives(request: dict[str, Any]) -> list[dict[str, Any]]:
    """The report's entries, the same on every rank. An error ends the rank, since the others would wait for it."""
    device = choose_device(request["device"], index=local_rank()).value
    tasks = [Task(name, "fp32") for name in _ON_HOST]
    tasks += [Task(name, precision) for name in _ON_DEVICE for precision in PRECISIONS]
    results = []
    with device.in_use(), join_ranks(device, even_alone=True) as ranks:
        for task in tasks:
            with _ending_a_hang(task, request["time_limit"] or SECONDS_FOR_A_PROBE):
                results.append(_run(task, device, ranks).for_report())
    return results


def _run(task: Task, device: Device, ranks: Ranks) -> Result:
    if task.precision != "fp32" and (reason := ranks.any_reason(device.lacks(Capability(task.precision)))):
        return Result(*task, "skipped", f"no {task.precision}: {reason}")
    began = perf_counter()
    collective = (_ON_DEVICE | _ON_HOST)[task.name]
    cases = [_Case(device, ranks, Precision(task.precision).dtype, size) for size in _SIZES]
    # A rank that has found a fault still takes part at the other sizes.
    faults = [_describe_fault(case, *collective(case)) for case in cases]
    fault = ranks.any_reason(next(filter(None, faults), None))
    return Result(*task, "failed" if fault else "passed", fault or "", seconds=perf_counter() - began)


def _describe_fault(case: _Case, found: Tensor, expected: Tensor) -> str | None:
    found = on_host(found)
    wrong = (found != expected).nonzero().flatten()
    if not len(wrong):
        return None
    first, size, ranks = wrong[0], case.size, case.ranks
    return (
        f"at size {size:,}, rank {ranks.rank} of {ranks.size} has {len(wrong):,} of {len(expected):,} values wrong, "
        f"the first {float(found[first]):.9g} in place of {float(expected[first]):.9g}"
    )


@contextmanager
def _ending_a_hang(task: Task, seconds: float) -> Iterator[None]:
    def end() -> None:
        say(f"{task} hung: no answer in {seconds:g} s")
        # No exception reaches a thread that waits inside a backend.
        os._exit(1)

    timer = Timer(seconds, end)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
