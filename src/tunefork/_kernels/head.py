"""Log-probabilities at targets only, in chunks, so that the tokens-by-vocabulary matrix never exists."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tunefork._devices import Device
from tunefork._kernels.candidates import Operator, kernel
from tunefork._kernels.softmax import Scaling

# Each chunk reads the whole head, so with fewer rows the product waits for memory.
_MIN_ROWS = 128


class TokenRows(NamedTuple):
    """`values` stand in place of the matrix's rows `ids`."""

    ids: Tensor
    values: Tensor


@dataclass(frozen=True)
class ChunkedHead:
    device: Device
    dtype: torch.dtype
    scaling: Scaling
    # They take the place of a few rows of a frozen head.
    token_rows: TokenRows | None = None

    @classmethod
    def of(cls, config: Any, device: Device, dtype: torch.dtype) -> "ChunkedHead":
        config = config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        cap = getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None)
        return cls(device, dtype, Scaling(scale, cap))

    def at_temperature(self, temperature: float) -> "ChunkedHead":
        return replace(self, scaling=self.scaling._replace(temperature=temperature))

    def __call__(self, layer: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
        """From `hidden` of (targets, hidden size) and the ids `targets`, their fp32 log-probabilities: (targets,)."""
        hidden, weight = hidden.to(self.dtype), layer.weight.to(self.dtype)
        bias = None if layer.bias is None else layer.bias.to(self.dtype)
        is_frozen = not any(part.requires_grad for part in layer.parameters())
        row_values = self.token_rows.values if self.token_rows else None
        # In fp16 small probabilities survive only when multiplied by the loss scale, which arrives later.
        if is_frozen and hidden.requires_grad and self.dtype != torch.float16:
            return _FrozenHead.apply(hidden, weight, bias, row_values, targets, self)
        return _RecomputedHead.apply(hidden, weight, bias, row_values, targets, self)

    def rows_at_once(self, vocabulary: int) -> int:
        return max(_MIN_ROWS, self.device.head_chunk_elements // vocabulary)

    def chunks(self, hidden: Tensor, weight: Tensor) -> Iterator[slice]:
        most_rows = self.rows_at_once(len(weight))
        rows = math.ceil(len(hidden) / math.ceil(len(hidden) / most_rows))
        return (slice(start, start + rows) for start in range(0, len(hidden), rows))

    def logprobs(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        return kernel(Operator.HEAD, self.device).forward(self._raw(hidden, weight, bias), targets, self.scaling)

    def logprobs_and_logit_grad(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        raw = self._raw(hidden, weight, bias)
        return kernel(Operator.HEAD, self.device).backward(raw, targets, self.scaling, factors)

    def back_to_hidden(self, logit_grad: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """`logit_grad` times the head, (rows, hidden size), and its `token_rows` columns, which are zeroed in it."""
        if not self.token_rows:
            return self._product(logit_grad, weight.T), logit_grad.new_empty(len(logit_grad), 0)
        ids, values = self.token_rows
        columns = logit_grad.index_select(1, ids)
        return self._product(logit_grad.index_fill_(1, ids, 0), weight.T) + columns @ values.to(self.dtype), columns

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """(rows, vocabulary) in fp32, from `weight` of (vocabulary, hidden size)."""
        return self.scaling.logits(self._raw(hidden, weight, bias))

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return kernel(Operator.PRODUCT, self.device)(self.device, [(x, weight)], bias=bias)

    def _raw(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raw = self._product(hidden, weight, bias)
        if self.token_rows:
            ids, values = self.token_rows
            own_bias = None if bias is None else bias.index_select(0, ids)
            raw.index_copy_(1, ids, nn.functional.linear(hidden, values.to(self.dtype), own_bias))
        return raw


class _FrozenHead(torch.autograd.Function):
    """Two products: a log-probability's derivative by its hidden state does not depend on the loss."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_values: Tensor | None,
        targets: Tensor,
        head: ChunkedHead,
    ) -> Tensor:
        logprobs = torch.empty_like(targets, dtype=torch.float32)
        hidden_grads, columns = torch.empty_like(hidden), []
        for rows in head.chunks(hidden, weight):
            logprobs[rows], logit_grad = head.logprobs_and_logit_grad(hidden[rows], weight, bias, targets[rows])
            hidden_grads[rows], own_columns = head.back_to_hidden(logit_grad, weight)
            columns.append(own_columns)
        ctx.save_for_backward(hidden_grads, *([torch.cat(columns), hidden] if ctx.needs_input_grad[3] else []))
        ctx.factor = head.scaling.grad_factor
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grads, *for_token_rows = ctx.saved_tensors
        factors, row_grad = (grad * ctx.factor)[:, None], None
        if for_token_rows:
            columns, hidden = for_token_rows
            row_grad = (columns * factors).T @ hidden.float()
        return hidden_grads * factors, None, None, row_grad, None, None


class _RecomputedHead(torch.autograd.Function):
    """The general case: the backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_values: Tensor | None,
        targets: Tensor,
        head: ChunkedHead,
    ) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden, weight, bias, targets)
        chunks = head.chunks(hidden, weight)
        return torch.cat([head.logprobs(hidden[rows], weight, bias, targets[rows]) for rows in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head: ChunkedHead = ctx.head
        hidden, weight, bias, targets = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        columns = []
        for rows in head.chunks(hidden, weight):
            factors = grad[rows, None] * head.scaling.grad_factor
            _, logit_grad = head.logprobs_and_logit_grad(hidden[rows], weight, bias, targets[rows], factors)
            if bias_grad is not None:
                bias_grad += logit_grad.sum(0, dtype=torch.float32)
            hidden_grad[rows], own_columns = head.back_to_hidden(logit_grad, weight)
            columns.append(own_columns)
            if weight_grad is not None:
                weight_grad += head.device.linear(logit_grad.T, hidden[rows].T)
        row_grad = torch.cat(columns).float().T @ hidden.float() if ctx.needs_input_grad[3] else None
        return hidden_grad, weight_grad, bias_grad, row_grad, None, None
