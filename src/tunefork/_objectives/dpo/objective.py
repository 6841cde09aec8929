"""Direct preference optimisation and its relatives: a weighted mix of losses on pairs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunefork._core.sequences import Example, TokenSequence
from tunefork._devices import upload
from tunefork._objectives.base import Batch, BatchItem, Forward, StepContext, sequences_of
from tunefork._objectives.dpo.losses import PAIR_LOSSES, Pairs
from tunefork._objectives.dpo.settings import DpoSettings
from tunefork._objectives.preference import (
    RANKING_METRICS,
    CachedReferenceObjective,
    ranking_sums,
    side_of,
    sum_by_owner,
    target_count,
)

# Every other loss is one term, of its own name.
_TERMS = {"sft": ("nll",), "cpo": ("cpo", "nll"), "orpo": ("orpo", "nll_with_prompt")}
# What a target belongs to. Only ORPO makes targets of the chosen side's prompt.
_PARTS = _CHOSEN, _REJECTED, _PROMPT = range(3)


@dataclass(frozen=True, eq=False)
class Pair(BatchItem):
    parts: NDArray[np.int64]
    """For each target, which of `_PARTS` it is in."""
    lengths: tuple[int, int]
    reference: tuple[float, float] = 0, 0


class Dpo(CachedReferenceObjective[DpoSettings, Pair]):
    def __init__(self, settings: DpoSettings) -> None:
        super().__init__(settings)
        weights: defaultdict[str, float] = defaultdict(float)
        for loss, weight in settings.loss.items():
            for term in _TERMS.get(loss, (loss,)):
                weights[term] += weight
        self.loss_weights = dict(weights)

    @property
    def needs_reference(self) -> bool:
        return not self.settings.is_reference_free

    def prepare(self, examples: Sequence[Example], context: StepContext, step: int) -> Batch[Pair]:
        pairs = [_pair(example, trains_prompt="nll_with_prompt" in self.loss_weights) for example in examples]
        if self.needs_reference:
            read = zip(pairs, examples, self.reference_logprobs(pairs, context), strict=True)
            pairs = [replace(pair, reference=_by_side(logprobs, example)) for pair, example, logprobs in read]
        tokens = {
            "nll": sum(pair.lengths[_CHOSEN] for pair in pairs),
            "nll_with_prompt": sum(len(pair.parts) - pair.lengths[_REJECTED] for pair in pairs),
        }
        return Batch(pairs, {name: tokens.get(name, len(pairs)) for name in (*self.loss_weights, *RANKING_METRICS)})

    def loss_sums(self, forward: Forward, items: Sequence[Pair]) -> Mapping[str, Tensor]:
        settings = self.settings
        owners = np.concatenate([len(_PARTS) * number + pair.parts for number, pair in enumerate(items)])
        logprobs = sum_by_owner(forward(sequences_of(items)), owners, len(_PARTS) * len(items)).view(len(items), -1)
        known = torch.tensor([(pair.reference, pair.lengths) for pair in items], dtype=torch.float32)
        reference, lengths = upload(known, logprobs.device).unbind(1)
        pairs = Pairs(
            logprobs[:, :_PROMPT] - reference, lengths, settings.beta, settings.label_smoothing, settings.simpo_margin
        )

        sums = {name: PAIR_LOSSES[name](pairs).sum() for name in self.loss_weights if name in PAIR_LOSSES}
        if "nll" in self.loss_weights:
            sums["nll"] = -logprobs[:, _CHOSEN].sum()
        if "nll_with_prompt" in self.loss_weights:
            sums["nll_with_prompt"] = -(logprobs[:, _CHOSEN] + logprobs[:, _PROMPT]).sum()
        is_per_token = "orpo" in self.loss_weights or "simpo" in self.loss_weights
        return sums | ranking_sums(settings.beta * pairs.per_token if is_per_token else pairs.rewards)


def _pair(example: Example, trains_prompt: bool) -> Pair:
    chosen, rejected = side_of(example, True), side_of(example, False)
    wholes = (TokenSequence(each.ids, (np.arange(len(each)) > 0) & (each.ids >= 0)) for each in chosen)
    scored = list(wholes) if trains_prompt else chosen
    lengths = target_count(chosen), target_count(rejected)
    is_reply = np.concatenate([own.trained[each.trained] for own, each in zip(chosen, scored, strict=True)])
    parts = np.concatenate([np.where(is_reply, _CHOSEN, _PROMPT), np.full(lengths[_REJECTED], _REJECTED)])
    return Pair([*scored, *rejected], parts, lengths)


def _by_side(logprobs: Sequence[float], example: Example) -> tuple[float, float]:
    chosen = sum(example.labels)
    return sum(logprobs[:chosen]), sum(logprobs[chosen:])
