"""QLoRA: the frozen linear layers and experts under an adapter are held in NF4."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from tunefork._devices import Device
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.nf4 import PORTABLE, Nf4Kernel, Packed
from tunefork._models.structure import expert_stacks, linear_layers, outermost_experts


class Nf4Weight(nn.Module):
    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor, device: Device) -> None:
        super().__init__()
        packed = Packed.of(weight)
        self.shape = packed.shape
        self.register_buffer("codes", packed.codes)
        self.register_buffer("scales", packed.scales)
        self._device = device
        self.packed_bytes = packed.codes.nbytes + packed.scales.nbytes
        self.dtype = weight.dtype

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.scales.view(torch.float32), self.shape)

    @property
    def kernel(self) -> Nf4Kernel:
        """The device's kernel cannot read a weight that is still on the host, or that has no values."""
        return kernel(Operator.NF4, self._device) if self.codes.device.type == self._device.type else PORTABLE

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        return self.packed.values(dtype, self.kernel)

    def make_shardable(self) -> None:
        """FSDP shards only parameters, and would cast any that is floating-point."""
        for name in ("codes", "scales"):
            setattr(self, name, nn.Parameter(getattr(self, name).view(torch.uint8), requires_grad=False))


class Nf4Stack(Nf4Weight):
    """One weight of a module of experts, which holds it in its `nf4_stacks` and has a placeholder under its name."""


def forward_with_whole_stacks(outer: nn.Module, experts: Any, *arguments: Any, **keywords: Any) -> Any:
    """The experts' own forward, or that of the peft layer `outer` around them, which both read whole weights."""
    placeholders = {name: getattr(experts, name) for name in experts.nf4_stacks}
    try:
        for name, stack in experts.nf4_stacks.items():
            setattr(experts, name, stack.dequantised(stack.dtype))
        return type(outer).forward(outer, *arguments, **keywords)
    finally:
        for name, placeholder in placeholders.items():
            setattr(experts, name, placeholder)


class Nf4Linear(Nf4Weight):
    def __init__(self, weight: Tensor, bias: nn.Parameter | None, is_transposed: bool, device: Device) -> None:
        """`is_transposed` says that `weight` is (in, out), as a Conv1D's is."""
        super().__init__(weight.T if is_transposed else weight, device)
        self.out_features, self.in_features = self.shape
        self.bias = bias
        self._is_transposed = is_transposed

    @property
    def weight(self) -> Tensor:
        """A new copy, laid out as the replaced layer's was. peft's DoRA reads it for its norms."""
        weight = self.dequantised(self.dtype)
        return weight.T if self._is_transposed else weight

    def few_rows_product(self, x: Tensor) -> Tensor | None:
        """From (rows, in), (rows, out) in fp32 and without the bias. None where the weight must be unpacked."""
        return self.kernel.few_rows_product(x, self.packed.mT)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return _Product.apply(x, None if self.bias is None else self.bias.to(x.dtype), self)


class _Product(torch.autograd.Function):
    """Dequantises again on the way back: autograd would keep every layer's whole weight until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Nf4Linear) -> Tensor:
        ctx.layer = layer
        product = layer.few_rows_product(x.reshape(-1, x.shape[-1]))
        if product is None:
            return functional.linear(x, layer.dequantised(x.dtype), bias)
        # A copy, since autograd forbids writing into a view that a custom function made.
        return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1).to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad = grad @ ctx.layer.dequantised(grad.dtype) if ctx.needs_input_grad[0] else None
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return x_grad, bias_grad, None


def nf4_weights(model: nn.Module) -> list[Nf4Weight]:
    return [module for module in model.modules() if isinstance(module, Nf4Weight)]


@contextmanager
def dequantising_to_fp32(model: nn.Module) -> Iterator[None]:
    dtypes = {weight: weight.dtype for weight in nf4_weights(model)}
    for weight in dtypes:
        weight.dtype = torch.float32
    try:
        yield
    finally:
        for weight, dtype in dtypes.items():
            weight.dtype = dtype


_ADAPTERS_OWN = {"lora_A", "lora_B", "modules_to_save"}


def quantised_layers(model: Any, unquantised: Collection[str] = ()) -> list[str]:
    """The names of the linear layers that `quantise` takes."""
    skipped = (*_ADAPTERS_OWN, *unquantised)
    return [name for name in linear_layers(model) if not any(f".{part}." in f".{name}." for part in skipped)]


def quantise(model: Any, device: Device, unquantised: Collection[str] = (), inside: nn.Module | None = None) -> None:
    """Quantises on the host what is still whole `inside` a module, apart from the modules named in `unquantised`.

    The layers use whichever NF4 kernel `device` holds at the time of a call.
    """
    wanted = set(map(id, (inside or model).modules()))
    # A module may have several names. Only names are held, so that each whole weight is freed in its turn.
    names: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(id(module), []).append(name)
    for key in [id(model.get_submodule(name)) for name in quantised_layers(model, unquantised)]:
        if key in wanted:
            whole = model.get_submodule(names[key][0])
            packed = Nf4Linear(whole.weight, whole.bias, isinstance(whole, Conv1D), device)
            for name in names[key]:
                model.set_submodule(name, packed)
    for outer, experts in [] if "experts" in unquantised else outermost_experts(inside or model):
        stacks = {name: Nf4Stack(getattr(experts, name), device) for _, name in expert_stacks(experts).values()}
        for name, stack in stacks.items():
            delattr(experts, name)
            experts.register_buffer(name, torch.zeros(1, device=stack.codes.device), persistent=False)
        if stacks:
            experts.nf4_stacks = nn.ModuleDict(stacks)
            outer.forward = partial(forward_with_whole_stacks, outer, experts)
