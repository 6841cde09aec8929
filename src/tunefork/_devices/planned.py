"""An accelerator that is not here, for `--dry-run --memory`."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunefork._devices.base import Capability, Device

# About what a GPU's driver and its libraries' workspaces take in each process.
_FOR_THE_DRIVER = 10**9


class PlannedCard(Device):
    """A current GPU with nothing else on it. Only fake tensors are ever put on it."""

    vendor = "any"

    def __init__(self, memory: int) -> None:
        super().__init__("cpu")
        self._memory = memory
        for capability in Capability:
            self._lacking[capability] = None

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"a card of {self._memory / 1e9:.3g} GB"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def total_memory(self) -> int:
        return self._memory

    def free_memory(self) -> int:
        return max(0, self._memory - _FOR_THE_DRIVER)
