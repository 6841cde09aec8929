"""Checking the kernel that a device uses for an operator against the operator's formula in fp32, and timing it.

Each case runs the kernel as a training step does, forward and backward.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tunefork._core.forest import Forest, build_forest
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Device, Precision, upload
from tunefork._kernels.candidates import Operator, Widths, kernel
from tunefork._kernels.experts import FrozenProduct, Routing, packed_product
from tunefork._kernels.head import ChunkedHead
from tunefork._kernels.nf4 import Packed
from tunefork._kernels.pointwise import Activation, Angles, Kernel, RmsNorm, Rotary
from tunefork._kernels.softmax import Scaling

# The relative gap, in any one result or gradient, that rounding explains in one operator.
LIMITS = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 2e-2}
# Enough for several tiles of any kernel, and a multiple of none.
CHECKED_ROWS = 300
_MAX_EXPERTS_CHECKED = 8
_MAX_PRODUCT_WIDTH, _LORA_RANK, _LORA_SCALE = 2048, 16, 1.5
_MIN_TIMINGS, _SECONDS_OF_TIMING = 5, 0.3
# Calls that have taken this long, after the first, need no more repeats.
_ENOUGH_SECONDS = 2
# A timed tree has at most this many times the tokens that keep the device busy.
_MAX_TREE_RATIO = 8


class Tree(NamedTuple):
    """The shape of one record in a forest, in tokens: a shared prefix, and branches of equal length under it."""

    prefix: int
    branch: int
    branches: int

    def __str__(self) -> str:
        return f"{self.prefix} + {self.branches} x {self.branch} tokens"

    @property
    def nodes(self) -> int:
        return self.prefix + self.branches * self.branch

    def for_timing(self, device: Device) -> "Tree":
        """In powers of two, so that like runs share a result. A tree that is too large first loses branches."""
        prefix, branch, branches = (2 ** round(math.log2(size)) if size else 0 for size in self)
        limit = _MAX_TREE_RATIO * min(device.saturating_tokens, 4096)
        while prefix + branch > limit:
            prefix, branch = prefix // 2, max(1, branch // 2)
        return Tree(prefix, branch, min(branches, (limit - prefix) // branch))

    def forest(self, nodes: int) -> Forest:
        """As many trees as `nodes` hold, and at least one."""
        trees = np.arange(max(1, nodes // self.nodes) * self.nodes, dtype=np.int32).reshape(-1, self.nodes)
        return _forest_of(
            np.concatenate([tree[: self.prefix], branch])
            for tree in trees
            for branch in np.split(tree[self.prefix :], self.branches)
        )


# For a trial that has no data: a prompt with two replies.
SHORT_TREE = Tree(128, 256, 2)


@dataclass(frozen=True)
class _Case:
    name: str
    # Of the inputs, which all get a gradient.
    shapes: Sequence[tuple[int, ...]]
    # On the device, in the run's dtype; and on the host, in fp32. Each gives a tensor or several.
    run: Callable[..., Any]
    formula: Callable[..., Any]


@dataclass(frozen=True)
class KernelTrial:
    operator: Operator
    device: Device
    precision: Precision
    widths: Widths

    def gaps(self, rows: int = CHECKED_ROWS) -> Iterator[tuple[str, float]]:
        """Each result and gradient in words, with its relative gap from the formula's."""
        small = replace(self, widths=replace(self.widths, experts=min(self.widths.experts, _MAX_EXPERTS_CHECKED)))
        for case in _CASES[self.operator](small, rows):
            inputs = [self.random(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(case.shapes, 2)]
            found = self._forward_backward(case.run, [self.place(each.detach()) for each in inputs])
            outputs = _several(case.formula(*inputs))
            grads = torch.autograd.grad(outputs, inputs, [self.random(*each.shape, seed=1) for each in outputs])
            names = ["the result"] * len(outputs) + [f"the gradient of input {n + 1}" for n in range(len(inputs))]
            for name, ours, exact in zip(names, found, [*outputs, *grads], strict=True):
                yield f"{name} of {case.name}", relative_gap(ours.detach().cpu(), exact.detach())

    def seconds(self, tree: Tree) -> float:
        """The least that the first case takes, with as many rows as keep the device busy. Attention gets `tree`s."""
        rows = self.device.saturating_tokens
        is_attention = self.operator is Operator.ATTENTION
        case = next(_attention_over(self, tree.forest(rows)) if is_attention else _CASES[self.operator](self, rows))
        inputs = [self._made_on_device(shape) for shape in case.shapes]
        grads = [self._made_on_device(each.shape, each.dtype) for each in self._forward(case.run, inputs)]
        times: list[float] = []
        while sum(times[1:]) < (_ENOUGH_SECONDS if len(times) < _MIN_TIMINGS else _SECONDS_OF_TIMING):
            self.device.synchronize()
            began = perf_counter()
            torch.autograd.grad(self._forward(case.run, inputs), inputs, grads)
            self.device.synchronize()
            times.append(perf_counter() - began)
        return min(times)

    @property
    def kernel(self) -> Any:
        return kernel(self.operator, self.device)

    def random(self, *shape: int, seed: int = 0) -> Tensor:
        """In fp32 on the host, already rounded, and the same whenever it is asked for."""
        generator = torch.Generator().manual_seed(hash((seed, *shape)) % 2**32)
        return torch.randn(shape, generator=generator).to(self.precision.dtype).float()

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.precision.dtype).to(self.device.torch)

    def _made_on_device(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """A few random rows again and again, since the host would take seconds to draw them all."""
        rows = self.place(self.random(min(shape[0], 16), *shape[1:])).to(dtype)
        return rows.index_select(0, upload(np.arange(shape[0]) % len(rows), rows.device))

    def _forward(self, run: Callable[..., Any], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.enable_grad(), self.precision.autocast(self.device):
            return _several(run(*(each.requires_grad_() for each in inputs)))

    def _forward_backward(self, run: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self._forward(run, inputs)
        grads = [self.place(self.random(*each.shape, seed=1)).to(each.dtype) for each in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def relative_gap(found: Tensor, expected: Tensor, least_norm: float = 1e-20) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=least_norm))


def _several(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def _attention(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    return _attention_over(trial, _mixed_forest(rows))


def _attention_over(trial: KernelTrial, forest: Forest) -> Iterator[_Case]:
    widths, rows = trial.widths, len(forest)
    attention = trial.kernel(forest, trial.device, trial.device.attention_span)
    value_size = widths.head_size // 2 if widths.has_narrow_values else widths.head_size
    shapes = [(widths.heads, widths.head_size), (widths.key_heads, widths.head_size), (widths.key_heads, value_size)]
    scale = 1.25 * widths.head_size**-0.5

    def run(window: int | None, *states: Tensor) -> Tensor:
        return attention(*(each.transpose(0, 1)[None] for each in states), scale, window).squeeze(0)

    def formula(window: int | None, query: Tensor, *others: Tensor) -> Tensor:
        key, value = (each.repeat_interleave(widths.heads // widths.key_heads, 1) for each in others)
        asking, seen = np.ogrid[:rows, :rows]
        is_near = forest.positions[asking] - forest.positions[seen] < (window or rows)
        visible = torch.from_numpy((seen <= asking) & (asking < forest.end[seen]) & is_near)
        scores = torch.einsum("qhd,khd->hqk", query, key) * scale
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value)

    for name, window in (("attention", None), ("attention in a window", rows // 8)):
        yield _Case(name, [(rows, *each) for each in shapes], partial(run, window), partial(formula, window))


def _mixed_forest(nodes: int) -> Forest:
    """Trees of a prompt with a long reply and two short ones, none of more than 1,024 nodes."""
    sequences = []
    for tree in np.array_split(np.arange(nodes, dtype=np.int32), nodes // 1024 + 2):
        prompt, *replies = np.split(tree, [len(tree) * share // 16 for share in (3, 13, 15)])
        sequences += [np.concatenate([prompt, reply]) for reply in replies]
    return _forest_of(sequences)


def _forest_of(sequences: Iterable[np.ndarray]) -> Forest:
    return build_forest([TokenSequence(ids, np.zeros(len(ids), dtype=bool)) for ids in sequences])


def _norm(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    size, epsilon = trial.widths.hidden, 1e-2
    frozen = trial.random(size)
    placed = trial.place(frozen)

    def run(x: Tensor, weight: Tensor = placed) -> Tensor:
        return RmsNorm.apply(trial.kernel, x, weight, epsilon, False, x.dtype)

    def formula(x: Tensor, weight: Tensor = frozen) -> Tensor:
        return x / (x.square().mean(1, keepdim=True) + epsilon).sqrt() * weight

    yield _Case("the norm", [(rows, size)], run, formula)
    yield _Case("a norm that trains", [(rows, size), (size,)], run, formula)


def _rotary(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    widths = trial.widths
    turns = trial.random(1, rows, widths.head_size // 2).repeat(1, 1, 2)
    angles = Angles.of(trial.place(turns.cos()), trial.place(turns.sin()))

    def formula(*states: Tensor) -> list[Tensor]:
        turned = (torch.cat([-each.chunk(2, 2)[1], each.chunk(2, 2)[0]], dim=2) for each in states)
        own = turns[0, :, None]
        return [each * own.cos() + other * own.sin() for each, other in zip(states, turned, strict=True)]

    shapes = [(rows, heads, turns.shape[2]) for heads in (widths.heads, widths.key_heads)]
    yield _Case("the rotation", shapes, partial(Rotary.apply, trial.kernel, angles), formula)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gating: Kernel, up: Tensor, gate: Tensor) -> Tensor:
        ctx.gating = gating
        ctx.save_for_backward(up, gate)
        return gating.forward(up, gate, Activation.SILU)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gating.backward(grad.clone(), *ctx.saved_tensors, Activation.SILU)[:2]


def _gate(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    shapes = [(rows, trial.widths.intermediate)] * 2
    yield _Case("the gate", shapes, partial(_Gate.apply, trial.kernel), lambda up, gate: up * functional.silu(gate))


def _head(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    """The hidden size is small, since the candidates differ only in the softmax."""
    vocabulary, size = trial.widths.vocabulary, 16
    head = ChunkedHead(trial.device, trial.precision.dtype, Scaling())
    rows = min(rows, head.rows_at_once(vocabulary))
    frozen, targets = trial.random(vocabulary, size), torch.arange(rows) * 7919 % vocabulary
    placed, targets_placed = trial.place(frozen), targets.to(trial.device.torch)

    def run(hidden: Tensor, weight: Tensor = placed) -> Tensor:
        layer: Any = SimpleNamespace(weight=weight, bias=None, parameters=lambda: [weight])
        return head(layer, hidden / 4, targets_placed)

    def formula(hidden: Tensor, weight: Tensor = frozen) -> Tensor:
        return -functional.cross_entropy(hidden / 4 @ weight.T, targets, reduction="none")

    yield _Case("the head", [(rows, size)], run, formula)
    yield _Case("a head that trains", [(rows, size), (vocabulary, size)], run, formula)


class _Product(torch.autograd.Function):
    """A frozen layer with a LoRA, whose products between them have every layout that a step uses."""

    @staticmethod
    def forward(ctx: Any, product: Any, weight: Tensor, bias: Tensor, x: Tensor, low: Tensor, lora_b: Tensor) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(weight, low, lora_b)
        return product([(low, lora_b), (x, weight)], _LORA_SCALE, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, low, lora_b = ctx.saved_tensors
        lora_grads = (ctx.product([term], _LORA_SCALE) for term in ((grad, lora_b.T), (grad.T, low.T)))
        return None, None, None, ctx.product([(grad, weight.T)]), *lora_grads


def _product(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    inputs, outputs = (min(each, _MAX_PRODUCT_WIDTH) for each in (trial.widths.hidden, trial.widths.intermediate))
    weight, bias = trial.random(outputs, inputs), trial.random(outputs)
    run = partial(_Product.apply, partial(trial.kernel, trial.device), trial.place(weight), trial.place(bias))

    def formula(x: Tensor, low: Tensor, lora_b: Tensor) -> Tensor:
        return x @ weight.T + _LORA_SCALE * low @ lora_b.T + bias

    yield _Case("a layer's product", [(rows, inputs), (rows, _LORA_RANK), (outputs, _LORA_RANK)], run, formula)


def _experts(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    widths = trial.widths
    scores = trial.random(rows, widths.experts)
    chosen = scores.argsort(dim=1, stable=True)[:, : widths.experts_per_token]
    routing = Routing.of(chosen.to(trial.device.torch), widths.experts)
    few = trial.random(min(widths.experts, _MAX_EXPERTS_CHECKED), widths.expert_intermediate, widths.hidden)
    stack = trial.place(few).repeat(-(-widths.experts // len(few)), 1, 1)[: widths.experts].mT

    def run(states: Tensor) -> Tensor:
        return FrozenProduct.apply(states, partial(trial.kernel, routing, trial.device), lambda: stack)

    def formula(states: Tensor) -> Tensor:
        parts = states.split(chosen.flatten().bincount(minlength=len(few)).tolist())
        return torch.cat([own @ matrix.T for own, matrix in zip(parts, few, strict=True)])

    yield _Case("the experts' product", [(chosen.numel(), widths.hidden)], run, formula)


def _nf4(trial: KernelTrial, rows: int) -> Iterator[_Case]:
    """Always with few rows, where the kernels differ most. The backward pass is what unpacks."""
    widths, place = trial.widths, trial.device.torch
    matrix = Packed.of(trial.random(min(widths.intermediate, 2048), widths.hidden)).mT
    placed = matrix.to(place)

    def product(x: Tensor, packed: Packed) -> Tensor:
        direct = trial.kernel.few_rows_product(x, packed)
        return x @ packed.values(x.dtype, trial.kernel) if direct is None else direct.to(x.dtype)

    yield _Case(
        "the NF4 product",
        [(7, widths.hidden)],
        lambda x: FrozenProduct.apply(x, product, lambda: placed),
        lambda x: x @ matrix.values(x.dtype),
    )
    if widths.experts:
        # Two of the four experts have no rows, and one has more than a tile of them.
        chosen = torch.tensor([1] * 19 + [3] * 2)
        stack = Packed.of(trial.random(4, min(widths.expert_intermediate, 128), widths.hidden)).mT
        by_expert = partial(packed_product, Routing.of(chosen[:, None].to(place), 4), trial.device)
        yield _Case(
            "the experts' NF4 product",
            [(len(chosen), widths.hidden)],
            lambda x: FrozenProduct.apply(x, by_expert, lambda: stack.to(place)),
            lambda x: (x @ stack.values(x.dtype))[chosen, torch.arange(len(x))],
        )


_CASES = {
    Operator.ATTENTION: _attention,
    Operator.NORM: _norm,
    Operator.ROTARY: _rotary,
    Operator.GATE: _gate,
    Operator.HEAD: _head,
    Operator.PRODUCT: _product,
    Operator.EXPERTS: _experts,
    Operator.NF4: _nf4,
}
