"""Probes of single operators: products, softmax, indexing, NF4, the optimizer's update, and the candidate kernels."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.adamw import adamw

from tunefork._checks.probes.trial import Trial, on_host
from tunefork._checks.supervisor import Widths
from tunefork._core.private_api import fused_adamw as fused_adamw_kernel
from tunefork._core.private_api import scale_in_place
from tunefork._devices import Capability
from tunefork._kernels.candidates import Operator
from tunefork._kernels.nf4 import BITSANDBYTES, PORTABLE, Nf4Kernel, Packed
from tunefork._kernels.trials import LIMITS, KernelTrial, Tree
from tunefork._training.update_rules import ADAMW_OPTIONS

_TOKENS = 40
# A quick probe builds no larger weight on the host.
_MAX_QUICK_WEIGHTS = 2**19
# A prime, so that a kernel that is off by some tiles or threads does not land on an equal row.
_DISTINCT_ROWS = 251


def matmul(trial: Trial) -> None:
    _check_linear(trial, 64, 64, 64)
    trial.check("4 products of 33x64 by 64x65", torch.bmm, trial.random(4, 33, 64), trial.random(4, 64, 65))


def large_matmul(trial: Trial) -> None:
    _check_linear(trial, 512, 512, 512)


def long_matmul(trial: Trial) -> None:
    _check_linear(trial, _TOKENS, 2048, 8192)


def layer_matmul(trial: Trial) -> None:
    widths = trial.widths
    _check_linear(trial, _TOKENS, widths.hidden, widths.heads * widths.head_size)
    _check_linear(trial, _TOKENS, widths.hidden, widths.intermediate)
    _check_linear(trial, _TOKENS, widths.intermediate, widths.hidden)


def head_matmul(trial: Trial) -> None:
    _check_linear(trial, _TOKENS, trial.widths.hidden, trial.widths.vocabulary)


def device_linear(trial: Trial) -> None:
    """The routes that the fused layers and the chunked head take. Their backward passes use transposed weights."""
    widths = Widths() if trial.subject.quick else trial.widths
    inner, outer = widths.hidden, widths.intermediate
    trial.need_speed_for(_TOKENS * inner * outer)
    x, bias, total = trial.random(_TOKENS, inner), trial.random(outer), trial.random(_TOKENS, outer)
    weight = trial.random(outer, inner)
    for case, placed in (("plain", trial.place(weight)), ("transposed", trial.place(weight.T.contiguous()).T)):
        found = trial.device.linear(trial.place(x), placed, trial.place(bias))
        trial.compare(f"linear with a {case} weight", found, x @ weight.T + bias)
        found = trial.device.add_linear(trial.place(total), trial.place(x), placed)
        trial.compare(f"add_linear with a {case} weight", found, x @ weight.T + total)


def one_output_linear(trial: Trial) -> None:
    # The sum hands the layer a gradient that is one number expanded.
    x, weight = trial.random(3840, 33).abs(), trial.random(1, 33).abs() / 16
    trial.check("3840x33 to one output, summed", lambda x, weight: functional.linear(x, weight).sum(), x, weight)


def baddbmm(trial: Trial) -> None:
    def ignoring_nan(left: Tensor, right: Tensor) -> Tensor:
        return torch.baddbmm(left.new_full((2, 16, 24), torch.nan), left, right, beta=0)

    trial.check("NaN under beta=0", ignoring_nan, trial.random(2, 16, 32), trial.random(2, 32, 24), reference=torch.bmm)


def softmax(trial: Trial) -> None:
    # Kernels change just past a power of two.
    for width in dict.fromkeys((64, 257, 513, 1025, 1400, trial.widths.vocabulary)):
        for operation in (torch.softmax, torch.log_softmax):
            trial.check(f"{operation.__name__} of width {width}", partial(operation, dim=1), trial.random(8, width))


def elementwise(trial: Trial) -> None:
    """What the losses and the sampler's noise need, at values where a naive kernel goes wrong."""
    trial.check("expm1 near 0", torch.expm1, 1e-6 * trial.random(8, 64))
    trial.check("logsigmoid far from 0", functional.logsigmoid, 100 * trial.random(8, 64))
    words = torch.randint(2**32, (512,), generator=trial.generator)
    found, expected = ((each ^ (each >> 16)) * (2**31 - 1) & (2**32 - 1) for each in (trial.place(words), words))
    trial.require(torch.equal(found.cpu(), expected), "shifts, products and masks of int64 differ from the CPU's")


def indexing(trial: Trial) -> None:
    widths = Widths() if trial.subject.quick else trial.widths
    rows, width = widths.vocabulary, widths.hidden
    # Each index comes twice, so that the backward pass must add, and the table's last row is among them.
    ids = torch.cat([torch.randint(rows, (_TOKENS,), generator=trial.generator), torch.tensor([0, rows - 1])]).repeat(2)
    trial.check(f"embedding of {rows}x{width}", functional.embedding, ids, trial.random(rows, width))
    states = trial.random(1, 4, 50, 16)
    trial.check("index_select", lambda x, nodes: x.transpose(1, 2).index_select(1, nodes), states, ids % 50)
    logits, targets = trial.random(len(ids), rows), ids[:, None]
    trial.check("gather", lambda x, index: x.gather(1, index), logits, targets)
    trial.check("scatter", lambda x, index, new: x.scatter(1, index, new), logits, targets, trial.random(len(ids), 1))


def multinomial(trial: Trial) -> None:
    vocabulary, draws, rows = 151_936, 2000, 16
    certain = torch.zeros(vocabulary)
    certain[vocabulary // 3] = 1
    chances = trial.place(certain)
    drawn = [torch.multinomial(chances, draws, replacement=True)]
    # One draw for each row is another kernel. An accelerator finishes them all; a CPU would need many seconds.
    deadline = perf_counter() + 0.5
    while len(drawn) * rows <= draws and perf_counter() < deadline:
        drawn.append(torch.multinomial(chances.repeat(rows, 1), 1)[:, 0])
    wrong = torch.cat(drawn).cpu() != vocabulary // 3
    trial.require(not wrong.any(), f"{int(wrong.sum())} of {len(wrong)} draws picked a token of probability 0")


def _check_linear(trial: Trial, rows: int, inner: int, outer: int) -> None:
    if trial.subject.quick and inner * outer > _MAX_QUICK_WEIGHTS:
        _check_repeating_linear(trial, rows, inner, outer)
        return
    trial.need_speed_for(rows * inner * outer)
    x, weight = trial.random(rows, inner), trial.random(outer, inner)
    trial.check(f"{rows}x{inner} by {inner}x{outer}", functional.linear, x, weight)


def _check_repeating_linear(trial: Trial, rows: int, inner: int, outer: int) -> None:
    """The device does the whole product. The weight's rows repeat, so the host needs only the distinct ones."""
    case = f"{rows}x{inner} by {inner}x{outer}"
    x, distinct, incoming = trial.random(rows, inner), trial.random(_DISTINCT_ROWS, inner), trial.random(rows, outer)
    kinds = torch.arange(outer) % _DISTINCT_ROWS
    placed = trial.place(x).requires_grad_()
    weight = trial.place(distinct).index_select(0, trial.place(kinds)).requires_grad_()
    found = functional.linear(placed, weight)
    trial.compare(f"{case}: the output", found, (x @ distinct.T)[:, kinds])
    of_x, of_weight = torch.autograd.grad(found, (placed, weight), trial.place(incoming))
    by_kind = torch.zeros(rows, _DISTINCT_ROWS).index_add_(1, kinds, incoming)
    trial.compare(f"{case}: the gradient of input 1", of_x, by_kind @ distinct)
    sample = torch.linspace(0, outer - 1, _DISTINCT_ROWS).long()
    sampled = of_weight.index_select(0, trial.place(sample))
    trial.compare(f"{case}: the gradient of input 2", sampled, incoming[:, sample].T @ x)


_MAX_ROWS = 512


def portable(trial: Trial) -> None:
    _check(trial, PORTABLE)


def bitsandbytes(trial: Trial) -> None:
    _check(trial, BITSANDBYTES)


def _check(trial: Trial, kernel: Nf4Kernel) -> None:
    """Against the portable path on the host. Nothing is summed, so only the last bit may differ."""
    dtype, place = trial.precision.dtype, trial.device.torch
    for shape in ((min(trial.widths.intermediate, _MAX_ROWS), trial.widths.hidden), (7, 33)):
        packed = Packed.of(trial.random(*shape))
        expected = packed.values(dtype).float()
        found = packed.to(place).values(dtype, kernel)
        trial.require(found.dtype == dtype, f"the weights come out in {found.dtype}")
        gap = float((on_host(found) - expected).abs().max() / expected.abs().max())
        trial.judge(f"a weight of a {shape[0]} x {shape[1]} matrix", gap, 2 * torch.finfo(dtype).eps)


_STEPS = 3


def plain_adamw(trial: Trial) -> None:
    _check_adamw(trial, fused=False)


def fused_adamw(trial: Trial) -> None:
    trial.need(Capability.FUSED_ADAMW)
    _check_adamw(trial, fused=True)


def clipping(trial: Trial) -> None:
    gradients = [trial.random(300, 70), trial.random(33)]
    placed = [trial.place(gradient) for gradient in gradients]
    expected = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    trial.compare("the gradients' norm", nn.utils.get_total_norm(placed), expected)
    scale_in_place(placed, 0.3)
    for found, gradient in zip(placed, gradients, strict=True):
        trial.compare("a scaled gradient", found, gradient * 0.3)


def _check_adamw(trial: Trial, fused: bool) -> None:
    for case, transposed in (("contiguous", False), ("transposed", True)):
        first, *gradients = (trial.random(48, 33) for _ in range(1 + _STEPS))
        placed = [trial.place(each) for each in (first, *gradients)]
        if transposed:
            # Gradients take their weight's strides, as autograd's do. Fused AdamW relies on that even on the CPU.
            placed = [each.T.contiguous().T for each in placed]
        found = on_host(_descend(placed[0], placed[1:], fused))
        expected = _descend(first.clone(), gradients, fused=False)
        trial.compare(f"the update of a {case} weight", found - first, expected - first)


def _descend(weight: Tensor, gradients: list[Tensor], fused: bool) -> Tensor:
    # The functional form picks the same kernels as the class, which would first spend seconds importing the compiler.
    mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
    step = torch.zeros(())
    options: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.1, **ADAMW_OPTIONS}
    for update, gradient in enumerate(gradients, 1):
        # Another factor each time, since Adam would cancel a constant one.
        if fused:
            fused_adamw_kernel(([weight], [gradient], [mean], [square]), update, 1 / update, **options)
        else:
            adamw([weight], [gradient / update], [mean], [square], [], [step], **options)
    return weight


def check_and_time(trial: Trial, operator: str, target: str, tree: Sequence[int]) -> None:
    trial.device.kernels = {operator: target}
    own = KernelTrial(Operator(operator), trial.device, trial.precision, trial.widths)
    for what, gap in own.gaps():
        trial.judge(what, gap, LIMITS[trial.precision.name])
    trial.kernel_seconds = own.seconds(Tree(*tree))
