"""Divergences between a student's and a teacher's distribution, exact over the vocabulary, in the chunked head."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from tunefork._kernels.head import ChunkedHead

# The columns that are given for each target. Only the loss has a gradient.
LOSS, DIVERGENCE, LOGPROB = range(3)


@dataclass(frozen=True)
class Divergence:
    """At `beta` 0 the forward KL, from teacher to student, and at 1 the reverse KL.

    Between them it is the generalised Jensen-Shannon divergence (Agarwal et al. 2024, arXiv:2306.13649).
    As in TRL, the loss is not multiplied by the square of the temperature.
    """

    beta: float = 0
    temperature: float = 1
    # Of the loss, the share that is the plain cross-entropy on the target, at temperature 1.
    ce_share: float = 0

    def reference(self, student: Tensor, teacher: Tensor, targets: Tensor) -> Tensor:
        """From each model's logits, (targets, its vocabulary), to (targets, 3), by autograd."""
        ours, theirs = self._logprobs(student / self.temperature, teacher / self.temperature)
        if self.beta in (0, 1):
            divergence = _kl(ours, theirs) if self.beta else _kl(theirs, ours)
        else:
            mixture = self._mixture(ours, theirs)
            divergence = self.beta * _kl(theirs, mixture) + (1 - self.beta) * _kl(ours, mixture)
        logprobs = _at(targets, (student / self.temperature).log_softmax(1))
        loss = (1 - self.ce_share) * divergence - self.ce_share * _at(targets, student.log_softmax(1))
        return torch.stack([loss, divergence.detach(), logprobs.detach()], 1)

    def with_logit_grad(self, student: Tensor, teacher: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The same from logits that the temperature has divided, and the loss's derivative by the student's."""
        ours, theirs = self._logprobs(student, teacher)
        spare = student.shape[1] - ours.shape[1]
        logprobs = _at(targets, student.log_softmax(1) if spare else ours)
        if self.beta == 0:
            weights = theirs.exp()
            divergence = theirs.sub_(ours).mul_(weights).sum(1)
            logit_grad = ours.exp_().sub_(weights)
        else:
            mixture = theirs if self.beta == 1 else self._mixture(ours, theirs)
            of_teacher = 0 if self.beta == 1 else self.beta * _kl(theirs, mixture)
            log_ratios, weights, share = mixture.neg_().add_(ours), ours.exp_(), 1 - self.beta or 1
            terms = log_ratios.mul_(weights)
            own = terms.sum(1, keepdim=True)
            divergence, logit_grad = of_teacher + share * own[:, 0], terms.addcmul_(weights, own, value=-1).mul_(share)
        loss, logit_grad = divergence, functional.pad(logit_grad, (0, spare)) if spare else logit_grad
        if self.ce_share:
            plain = (student * self.temperature).log_softmax(1)
            picked = plain.gather(1, targets[:, None])
            loss = (1 - self.ce_share) * divergence - self.ce_share * picked[:, 0]
            plain_grad = plain.exp_().scatter_(1, targets[:, None], picked.expm1())
            logit_grad.mul_(1 - self.ce_share).add_(plain_grad, alpha=self.ce_share * self.temperature)
        return torch.stack([loss, divergence, logprobs], 1), logit_grad

    @staticmethod
    def _logprobs(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """A head may be padded wider than the tokenizer, so both are over the tokens that both have."""
        width = min(student.shape[1], teacher.shape[1])
        return student[:, :width].log_softmax(1), teacher[:, :width].log_softmax(1)

    def _mixture(self, ours: Tensor, theirs: Tensor) -> Tensor:
        ours, theirs = ours + math.log1p(-self.beta), theirs + math.log(self.beta)
        return torch.maximum(ours, theirs) + (ours - theirs).abs().neg().exp().log1p()


def _kl(logprobs: Tensor, others: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - others)).sum(1)


def _at(targets: Tensor, logprobs: Tensor) -> Tensor:
    return logprobs.gather(1, targets[:, None])[:, 0]


@dataclass(frozen=True, kw_only=True)
class DivergenceHead(ChunkedHead):
    """To the chunked head's autograd functions, a target is a row's number, and its log-probability minus its loss."""

    divergence: Divergence
    targets: Tensor
    # From the numbers of some rows, the teacher's logits there.
    teacher_logits: Callable[[Tensor], Tensor]
    _chunks: list[Tensor] = field(default_factory=list)

    def columns(self, layer: torch.nn.Linear, hidden: Tensor) -> Tensor:
        """As `Divergence.reference` gives them."""
        losses = -self(layer, hidden, torch.arange(len(hidden), device=hidden.device))
        return torch.cat([losses[:, None], torch.cat(self._chunks)[:, DIVERGENCE:]], 1)

    def logprobs(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        return self.logprobs_and_logit_grad(hidden, weight, bias, targets)[0]

    def logprobs_and_logit_grad(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        logits, teacher = self.logits(hidden, weight, bias), self.teacher_logits(targets)
        teacher = teacher if self.divergence.temperature == 1 else teacher.div_(self.divergence.temperature)
        columns, logit_grad = self.divergence.with_logit_grad(logits, teacher, self.targets.index_select(0, targets))
        self._chunks.append(columns)
        return -columns[:, LOSS], self.scaling.through_cap(logit_grad, logits, factors).to(self.dtype)
