"""The model that a run began with, which is the policy with other values in the weights that train."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from tunefork._distributed.ranks import local_part


class Reference:
    """Keeps this rank's part of the first values: of an adapter little, and of a whole model a whole copy."""

    def __init__(self, weights: Iterable[Tensor], on_host: bool) -> None:
        self._weights = list(weights)
        parts = map(local_part, self._weights)
        self.parts = [part.to("cpu" if on_host else part.device, copy=True) for part in parts]

    def take_present_values(self) -> None:
        for weight, part in zip(self._weights, self.parts, strict=True):
            part.copy_(local_part(weight))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, weight in enumerate(self._weights):
            part, other = local_part(weight), self.parts[index]
            # FSDP keeps views of its weights' memory, so theirs must stay where it is.
            if type(weight) is nn.Parameter and part.device == other.device:
                self.parts[index], weight.data = part, other
            else:
                self.parts[index] = part.to(other.device, copy=True)
                part.copy_(other)
