"""`torch`, imported at its first use.

A method's module holds its settings beside its loss. `--help` reads the settings, and must not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch"), name)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()
