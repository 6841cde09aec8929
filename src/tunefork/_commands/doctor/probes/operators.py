"""Probes of products, softmax, elementwise functions, indexing and sampling."""

from functools import partial
from time import perf_counter

import torch
from torch import Tensor
from torch.nn import functional

from tunefork._commands.doctor.probes.trial import Trial
from tunefork._commands.doctor.protocol import Widths

_TOKENS = 40
# A quick probe builds no larger weight on the host.
_MOST_QUICK_WEIGHTS = 2**19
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
    if trial.subject.quick and inner * outer > _MOST_QUICK_WEIGHTS:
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
