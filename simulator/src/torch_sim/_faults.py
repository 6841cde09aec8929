"""Switching faults on and off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torch_sim import _native
from torch_sim._faulty_kernels import KERNELS
from torch_sim._overrides import override

# These lie below the operators, in the C++.
_FLAGS = ("saturate", "event_hang")
NAMES = (*KERNELS, *_FLAGS)


@contextmanager
def faults(*names: str) -> Iterator[None]:
    """Put these faults into every simulated device of this process, beside those that it already has."""
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"Unknown faults: {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    with ExitStack() as undo:
        for name in dict.fromkeys(names):
            if name in _FLAGS:
                flag = _native.flag(name)
                undo.callback(setattr, flag, "value", flag.value)
                flag.value = True
            else:
                kernel, namespace, operators = KERNELS[name]
                library = torch.library.Library(namespace, "IMPL")
                undo.callback(library._destroy)
                for operator in operators:
                    override(library, operator, kernel)
        yield
