"""Switching faults on and off."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from torch_sim import _native
from torch_sim._faulty_kernels import KERNELS, FaultyKernel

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
                library = torch.library.Library("aten", "IMPL")
                undo.callback(library._destroy)
                kernel, operators = KERNELS[name]
                for operator in operators:
                    _override(library, operator, kernel)
        yield


def _override(library: torch.library.Library, operator: str, kernel: FaultyKernel) -> None:
    keys = ["PrivateUse1"]
    # torch takes some operators apart before they reach a device: above autograd, or in inference mode below it.
    if operator in ("scaled_dot_product_attention", "linear"):
        keys.append("AutogradPrivateUse1")
    sound = {key: torch.library.get_kernel(f"aten::{operator}", key) for key in keys}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            library.impl(operator, partial(_call, kernel, sound[key]), key, with_keyset=True, allow_override=True)


def _call(kernel: FaultyKernel, sound: Any, keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(partial(sound.call_boxed, keys), *args, **kwargs)
