"""Taking this rank's share of some groups through the policy, within the device's memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tunefork._budget import Budget, size_of
from tunefork._meter import Meter, Purpose
from tunefork._objectives.base import G, sequences_of
from tunefork._parallel import Parallel

T = TypeVar("T")


@dataclass(frozen=True)
class Pass(Generic[G]):
    groups: Sequence[G]
    # 1, or 0 for a pass that only keeps step with the other ranks.
    weight: float
    is_last: bool


@dataclass
class Work(Generic[G]):
    """This rank's passes. It remembers the latest, which is to blame if memory runs out."""

    shares: Sequence[tuple[Sequence[G], float]]
    latest: Sequence[G] = ()

    def __iter__(self) -> Iterator[Pass[G]]:
        for number, (groups, weight) in enumerate(self.shares, 1):
            self.latest = groups
            yield Pass(groups, weight, is_last=number == len(self.shares))


@dataclass(frozen=True)
class Passes:
    parallel: Parallel
    budget: Budget
    meter: Meter

    def run(self, groups: Sequence[G], do: Callable[[Work[G]], T], purpose: Purpose) -> T:
        """`do` this rank's work, in smaller passes each time that memory runs out."""
        policy = self.budget.policy
        while True:
            shares = self.budget.cut(groups)
            own = shares[self.parallel.ranks.rank]
            idle = self.parallel.passes(len(own), max(map(len, shares))) - len(own)
            work = Work([(each, 1.0) for each in own] + [([min(groups, key=size_of)], 0.0) for _ in range(idle)])
            try:
                result = do(work)
            except (RuntimeError, MemoryError) as error:
                if not policy.device.is_out_of_memory(error):
                    raise
            else:
                self.meter.count([sequences_of(each) for share in shares for each in share], purpose)
                return result
            # Only here, past the handler, has the error let go of the failed pass's tensors.
            self.budget.shrink(work.latest)
            self.parallel.recover()
            policy.zero_grad()
            policy.device.empty_cache()
