"""Counting the bytes that operators on fake tensors would hold, and those that they would send to other ranks."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tunefork._core.private_api import GROUPED_MM, READ_SCALAR, TorchDispatchMode, group_size_among, tree_leaves
from tunefork._models.fast.savings import TO_HOST
from tunefork._models.memory.footprint import Traffic

# A few layers take a few thousand, and in tiles ten times that. Far more come from a Python loop over tokens, which
# would take minutes.
_MAX_OPERATORS = 80_000


# By operator: what it carries, which argument is the whole, and how often a rank sends the others' parts of that.
_COLLECTIVES = {
    "c10d::_allgather_base_": (Traffic.WEIGHTS, 0, 1),
    "c10d::_reduce_scatter_base_": (Traffic.GRADIENTS, 1, 1),
    "c10d::allreduce_": (Traffic.SUMS, 0, 2),
    "c10d::alltoall_base_": (Traffic.ACTIVATIONS, 1, 1),
    "c10d::allgather_": (Traffic.ACTIVATIONS, 0, 1),
}


class LiveBytes(TorchDispatchMode):
    """Follows each storage that an operator makes or that is resized, until it is freed. No other counts."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.sent: Counter[Traffic] = Counter()
        self._peak = 0
        self._operators = 0
        self._sizes: dict[int, int] = {}
        self._gather_buffers: set[int] = set()

    @property
    def lasting(self) -> int:
        """Without the buffer that FSDP keeps from one layer's gathering until the next."""
        return self.now - sum(self._sizes[each] for each in self._gather_buffers)

    def take_peak(self) -> int:
        """The most that was held since the last call."""
        peak, self._peak = self._peak, self.now
        return peak

    @contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP frees and refills a gathered weight by resizing its storage, which is no operator."""

        def resize(storage: UntypedStorage, size: int) -> Any:
            result = plain_resize(storage, size)
            self._follow(storage)
            return result

        plain_resize = UntypedStorage.resize_
        UntypedStorage.resize_ = resize  # type: ignore[method-assign, assignment]
        try:
            with self:
                yield
        finally:
            del UntypedStorage.resize_  # The class inherits it.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return operator(*args)
        self._operators += 1
        if self._operators > _MAX_OPERATORS:
            raise RuntimeError(f"a few of its layers take over {_MAX_OPERATORS:,} operators")
        result = _apply(operator, args, kwargs or {})
        if operator.is_view:
            return result
        if operator is TO_HOST:
            self.sent[Traffic.OFFLOADED] += result.nbytes
            return result
        if operator.namespace == "c10d":
            self._note_collective(operator.name(), args)
        given = _storages((args, kwargs))
        for identity, storage in _storages(result).items():
            if identity not in given:
                self._follow(storage)
        return result

    def _note_collective(self, name: str, args: Any) -> None:
        traffic, whole, times = _COLLECTIVES[name]
        ranks = group_size_among(args)
        self.sent[traffic] += times * sum(each.nbytes for each in tree_leaves(args[whole])) * (ranks - 1) // ranks
        if traffic is Traffic.WEIGHTS:
            self._gather_buffers |= _storages(args[whole]).keys() & self._sizes.keys()

    def _follow(self, storage: UntypedStorage) -> None:
        if (identity := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._release, identity)
        self.now += storage.nbytes() - self._sizes.get(identity, 0)
        self._sizes[identity] = storage.nbytes()
        self._peak = max(self._peak, self.now)

    def _release(self, identity: int) -> None:
        self.now -= self._sizes.pop(identity)
        self._gather_buffers.discard(identity)


def _apply(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator is READ_SCALAR:
        # Fake tensors have no values. Models read one to pick between equal sizes, such as two rotary tables.
        return False if args[0].dtype == torch.bool else 0
    if operator is GROUPED_MM:
        # The experts' product runs in any dtype, but torch's rule for its shape takes only bf16.
        left, right, *others = args
        return operator(left.bfloat16(), right.bfloat16(), *others, **kwargs).to(left.dtype)
    return operator(*args, **kwargs)


def _storages(tree: Any) -> dict[int, UntypedStorage]:
    """A sharded weight has no storage of its own."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not hasattr(leaf, "to_local"))
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
