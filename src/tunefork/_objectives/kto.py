"""KTO: each reply is good or bad on its own, and is measured against the step's drift from the reference.

Ethayarajh et al. 2024, arXiv:2402.01306.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from tunefork._config import TrainSettings
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, TokenSequence
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, StepContext, sequences_of, upload
from tunefork._objectives.preference import CachedReferenceObjective, Side, side_of, sum_by_owner, target_count

if TYPE_CHECKING:
    from torch import Tensor


class KtoSettings(TrainSettings):
    """KTO"""

    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    beta: float = Field(0.1, gt=0)
    """Scales the implicit rewards; a higher one keeps the model nearer its reference."""
    good_weight: float = Field(1, gt=0)
    """The weight of a good reply's loss. Raise it where good replies are the fewer."""
    bad_weight: float = Field(1, gt=0)
    """The weight of a bad reply's loss. Raise it where bad replies are the fewer."""

    @model_validator(mode="after")
    def _step_has_another_record(self) -> Self:
        if self.batch_size < 2:
            raise ValueError(
                "KTO estimates its KL term from the other records of a step, so --batch-size must be at least 2. "
                "To save memory, lower --micro-tokens"
            )
        return self


@dataclass(frozen=True, eq=False)
class Reply(BatchItem):
    is_good: bool
    reference: float
    kl: float
    """The whole step's estimate."""


class Kto(CachedReferenceObjective[KtoSettings, Reply]):
    loss_weights: Mapping[str, float] = {"kto": 1.0}

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Reply]:
        sides = [(side, is_good) for example in examples for is_good, side in _sides(example).items()]
        mismatched = list(_mismatched(examples, self.settings.max_length))
        # In one reading, each reply beside the mismatched one that shares its prompt.
        beside = mismatched or [[]] * len(sides)
        together = [BatchItem([*side, *other]) for (side, _), other in zip(sides, beside, strict=True)]
        read = list(zip(sides, self.reference_logprobs(together, context), strict=True))

        kl = 0.0
        if mismatched:
            policy = sum(
                float(each.sum()) for each in context.forward_no_grad([BatchItem(side) for side in mismatched])
            )
            reference = sum(sum(logprobs[len(side) :]) for (side, _), logprobs in read)
            kl = max((policy - reference) / len(mismatched), 0.0)
        replies = [Reply(side, is_good, sum(logprobs[: len(side)]), kl) for (side, is_good), logprobs in read]
        good = sum(reply.is_good for reply in replies)
        counts = {"kto": len(replies), "good_reward": good, "bad_reward": len(replies) - good, "kl": len(mismatched)}
        return Batch(replies, counts, precomputed={"kl": kl * len(mismatched)})

    def loss_sums(self, forward: Forward, items: Sequence[Reply]) -> Mapping[str, Tensor]:
        settings = self.settings
        owners = np.repeat(np.arange(len(items)), [target_count(reply.sequences) for reply in items])
        logprobs = sum_by_owner(forward(sequences_of(items)), owners, len(items))
        sign_and_weight = {True: (1, settings.good_weight), False: (-1, settings.bad_weight)}
        known = [(reply.reference, reply.kl, *sign_and_weight[reply.is_good]) for reply in items]
        reference, kl, signs, weights = upload(torch.tensor(known, dtype=torch.float32), logprobs.device).unbind(1)
        logratios = logprobs - reference
        rewards = settings.beta * logratios.detach()
        return {
            "kto": (weights * kto_loss(logratios, signs, kl, settings.beta)).sum(),
            "good_reward": torch.where(signs > 0, rewards, 0).sum(),
            "bad_reward": torch.where(signs < 0, rewards, 0).sum(),
        }


def _sides(example: Example) -> dict[bool, Side]:
    return {is_good: side for is_good in (True, False) if (side := side_of(example, is_good))}


def _mismatched(examples: Sequence[Example], max_length: int | None) -> Iterator[Side]:
    """For each side, its prompt with a reply of the record before. Nothing where a step has only one record."""
    for index, example in enumerate(examples):
        # A source with a weight over 1 can put the same record into a step twice.
        earlier = (examples[index - back] for back in range(1, len(examples)))
        if other := next((each for each in earlier if each.row != example.row), None):
            replies = _sides(other)
            for is_good, side in _sides(example).items():
                reply = replies.get(is_good) or replies[not is_good]
                yield [_joined(side[0], sequence, max_length) for sequence in reply]


def _joined(prompt: TokenSequence, reply: TokenSequence, max_length: int | None) -> TokenSequence:
    """All before the first target of `prompt`, then all from the first target of `reply`."""
    end, start = prompt.trained.argmax(), reply.trained.argmax()
    ids = np.concatenate([prompt.ids[:end], reply.ids[start:]])[:max_length]
    trained = np.concatenate([prompt.trained[:end], reply.trained[start:]])[:max_length]
    # What follows the last target may be part of an image.
    length = len(ids) - trained[::-1].argmax() if (ids < 0).any() else len(ids)
    return TokenSequence(ids[:length], trained[:length])


def kto_loss(logratios: Tensor, signs: Tensor, kl: Tensor, beta: float) -> Tensor:
    """`signs` is 1 for a good reply and -1 for a bad one."""
    return torch.sigmoid(beta * signs * (kl - logratios))


METHOD = Method(
    "Tune a model on replies labelled good or bad.",
    KtoSettings,
    Kto,
    takes="labels",
    measures={"loss": {"beta", "good_weight", "bad_weight"}},
)
