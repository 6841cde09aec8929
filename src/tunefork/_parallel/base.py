"""What the loop asks of a kind of parallelism, with the answers for one process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn

from tunefork._ranks import Ranks

T = TypeVar("T")


class Parallel:
    """After a step's last pass, each rank holds its part of the gradients' sum over all ranks."""

    # Whether every rank must call the model's layers equally often.
    in_lockstep = False

    def __init__(self, policy: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self.forward: Callable[..., Tensor] = policy
        # Where several ranks hold the same weights, one of them answers for their norm.
        self.is_first_replica = ranks.is_first

    def passes(self, own: int, most: int) -> int:
        """The passes to make, where this rank has work for `own` and the busiest for `most`."""
        return max(own, 1)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds one forward and backward pass."""
        return nullcontext()

    def inside(self, work: Callable[[], T]) -> T:
        """Do `work` without gradients on the policy's parts, with the weights outside its layers whole."""
        return work()

    def recover(self) -> None:
        """Forget a pass that an error cut short."""

    def whole(self, weight: Tensor, part: Tensor) -> Tensor:
        """On the host, the tensor of which `part`, laid out as `weight` is, is this rank's. All ranks call it."""
        return part.cpu()

    def part(self, whole: Tensor) -> Tensor:
        return whole
