"""`torch`, imported at its first use.

A method's module holds its settings beside its loss. `--help` reads the settings, and must not wait for torch.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def importing() -> Iterator[None]:
    """torch and transformers make a million objects that all stay, and the collector would scan them repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
