"""The head's softmax over one chunk of logits, with its derivative. This is the reference kernel."""

from typing import NamedTuple

from torch import Tensor

from tunefork._kernels.pointwise import Kernel


class Scaling(NamedTuple):
    """Some families scale the head's raw output, and some then squash it into (-cap, cap)."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def logits(self, raw: Tensor) -> Tensor:
        """In fp32. It may write into `raw`."""
        logits = raw.float()
        if self.scale != 1:
            logits *= self.scale
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def through_cap(self, logit_grad: Tensor, logits: Tensor, factors: Tensor | None) -> Tensor:
        """A derivative by the `logits` as one by what went into the cap, times any `factors`. It writes into both."""
        if self.cap:
            logit_grad *= 1 - logits.mul_(self.temperature / self.cap).square_()
        return logit_grad if factors is None else logit_grad.mul_(factors)

    @property
    def grad_factor(self) -> float:
        return -self.scale / self.temperature


def _logprobs(raw: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
    return scaling.logits(raw).log_softmax(dim=1).gather(1, targets[:, None])[:, 0]


def _with_logit_grad(raw: Tensor, targets: Tensor, scaling: Scaling, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """The log-probabilities, (rows,), and their derivative by `raw`, which is (rows, vocabulary), in its dtype.

    That is `softmax - one_hot(target)`, times any `factors` of (rows, 1), and without the scaling's `grad_factor`.
    """
    logits = scaling.logits(raw)
    every = logits.log_softmax(dim=1)
    logprobs = every.gather(1, targets[:, None])
    logit_grad = every.exp_().scatter_(1, targets[:, None], logprobs.expm1())
    return logprobs[:, 0], scaling.through_cap(logit_grad, logits, factors).to(raw.dtype)


SOFTMAX = Kernel(_logprobs, _with_logit_grad)
