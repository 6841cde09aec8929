"""Wrapping an operator's kernel for this device in a Python function."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Kernel = Callable[..., Any]

# torch takes these apart before they reach a device: above autograd, or in inference mode below it.
_COMPOSITE = ("scaled_dot_product_attention", "linear")


def override(library: torch.library.Library, operator: str, wrapper: Kernel) -> None:
    """While `library` lives, `wrapper` is called with the kernel that it replaces and that kernel's arguments."""
    keys = ["PrivateUse1", "AutogradPrivateUse1"] if operator in _COMPOSITE else ["PrivateUse1"]
    replaced = {key: torch.library.get_kernel(f"{library.ns}::{operator}", key) for key in keys}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            library.impl(operator, partial(_call, wrapper, replaced[key]), key, with_keyset=True, allow_override=True)


def _call(wrapper: Kernel, replaced: Any, keys: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(partial(replaced.call_boxed, keys), *args, **kwargs)
