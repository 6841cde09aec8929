"""Autocast rules, after CUDA's: products in half precision, and what needs the range in fp32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from torch_sim._settings import NAME

_HALF = (
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "convolution", "einsum",
    "linalg_multi_dot", "linalg_vecdot", "linear", "matmul", "mm", "mv", "prelu", "scaled_dot_product_attention",
)  # fmt: skip
_FULL = (
    "binary_cross_entropy_with_logits", "cosine_similarity", "cumprod", "cumsum", "exp", "expm1", "group_norm",
    "huber_loss", "kl_div", "l1_loss", "layer_norm", "linalg_vector_norm", "log", "log10", "log1p", "log2",
    "log_softmax.int", "logsumexp", "mse_loss", "nll_loss", "nll_loss2d", "pow.Scalar", "pow.Tensor_Scalar",
    "pow.Tensor_Tensor", "prod", "prod.dim_int", "reciprocal", "rsqrt", "smooth_l1_loss", "softmax.int", "softplus",
    "sum", "sum.dim_IntList",
)  # fmt: skip
_WIDEST = ("addcdiv", "addcmul", "atan2", "bilinear", "dot", "index_put", "scatter_add", "tensordot")

_KEY = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))
_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    for names, choose in ((_HALF, _half), (_FULL, _full), (_WIDEST, _widest)):
        for name in names:
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _library.impl(name, partial(_run, operator, choose), "AutocastPrivateUse1")


def _half(args: tuple[Any, ...]) -> torch.dtype:
    return torch.get_autocast_dtype(NAME)


def _full(args: tuple[Any, ...]) -> torch.dtype:
    return torch.float32


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    has_full = any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args)
    return torch.float32 if has_full else _half(args)


def _run(operator: OpOverload, choose: Callable[[tuple[Any, ...]], torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    dtype = choose(args)

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.device.type == NAME and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return operator(*tree_map_only(Tensor, cast, args), **kwargs)
