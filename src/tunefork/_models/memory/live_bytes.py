"""Counting the bytes that operators on fake tensors would hold."""

import weakref
from typing import Any

import torch
from torch import Tensor

from tunefork._core.private_api import GROUPED_MM, READ_SCALAR, TorchDispatchMode, tree_leaves

# A few layers take a few thousand. Far more come from a Python loop over tokens, which would take minutes.
_MOST_OPERATORS = 30_000


class LiveBytes(TorchDispatchMode):
    """Follows each storage that an operator makes, until it is freed. Those that were there before do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self._peak = 0
        self._operators = 0

    def take_peak(self) -> int:
        """The most that was held since the last call."""
        peak, self._peak = self._peak, self.now
        return peak

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return operator(*args)
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            raise RuntimeError(f"a few of its layers take over {_MOST_OPERATORS:,} operators")
        result = _apply(operator, args, kwargs or {})
        given = _storages((args, kwargs))
        for identity, storage in _storages(result).items():
            if identity not in given:
                self.now += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self._peak = max(self._peak, self.now)
        return result

    def _release(self, size: int) -> None:
        self.now -= size


def _apply(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator is READ_SCALAR:
        # Fake tensors have no values. Models read one to pick between equal sizes, such as two rotary tables.
        return False if args[0].dtype == torch.bool else 0
    if operator is GROUPED_MM:
        # The experts' product runs in any dtype, but torch's rule for its shape takes only bf16.
        left, right, *others = args
        return operator(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
    return operator(*args, **kwargs)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return {id(storage): storage for storage in storages}
