"""Direct preference optimisation and its relatives: a weighted mix of losses on pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo, field_validator, model_validator

from tunefork._config import TrainSettings
from tunefork._core.lazy import torch
from tunefork._core.sequences import Example, TokenSequence
from tunefork._objectives.base import Batch, BatchItem, Forward, Method, StepContext, sequences_of, upload
from tunefork._objectives.pair_losses import PAIR_LOSSES, Pairs
from tunefork._objectives.preference import (
    RANKING_METRICS,
    CachedReferenceObjective,
    ranking_sums,
    side_of,
    sum_by_owner,
    target_count,
)

if TYPE_CHECKING:
    from torch import Tensor


WITH_REFERENCE = ("sigmoid", "hinge", "ipo", "robust", "bco_pair", "apo_zero", "apo_down")
WITHOUT_REFERENCE = ("orpo", "cpo", "simpo")
LOSSES = (*WITH_REFERENCE, "sft", *WITHOUT_REFERENCE)
_SMOOTHED = ("robust", "cpo", "simpo")

# For each setting, a loss that needs a default of its own, that default, and the default of all other losses.
_DEFAULTS_BY_LOSS = {
    "beta": ("simpo", 2.0, 0.1),
    "label_smoothing": ("robust", 0.1, 0.0),
    "simpo_margin": ("simpo", 0.5, 0.0),
}


def _read_mix(value: object) -> dict[str, object]:
    parts = value.split(",") if isinstance(value, str) else value
    if isinstance(parts, Mapping):
        terms = list(parts.items())
    elif isinstance(parts, list | tuple):
        split = (str(part).partition("=") for part in parts)
        terms = [(name.strip(), weight.strip() if has_weight else 1) for name, has_weight, weight in split]
    else:
        terms = []
    if not 0 < len(terms) == len(dict(terms)):
        raise ValueError("expected a loss, or a mix that names each loss once, as in sigmoid=1,sft=0.2")
    for name, _ in terms:
        if name not in LOSSES:
            raise ValueError(f"there is no loss {name!r}; choose from {', '.join(LOSSES)}")
    return dict(terms)


def _write_mix(mix: Mapping[str, float]) -> str:
    """As text, which keeps the order in which the terms are added."""
    return ",".join(name if weight == 1 else f"{name}={weight}" for name, weight in mix.items())


Mix = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_read_mix), PlainSerializer(_write_mix)]


class DpoSettings(TrainSettings):
    """DPO"""

    # Short runs of small models gain from 25 times this rate. It stays low because published recipes for larger
    # models are as low, such as 5e-6 for Zephyr-7B with QLoRA.
    default_lrs: ClassVar[tuple[float, float]] = 2e-5, 2e-6

    loss: Mix = Field("sigmoid", validate_default=True)
    """sigmoid, hinge, ipo, robust, bco_pair, apo_zero, apo_down, sft, or a weighted mix as in sigmoid=1,sft=0.2.
    orpo, cpo and simpo need no reference model."""
    beta: float = Field(None, gt=0, validate_default=True)
    """Scales the implicit rewards; a higher one keeps the model nearer its reference. Default: 0.1, or 2 for simpo."""
    label_smoothing: float = Field(None, ge=0, lt=0.5, validate_default=True)
    """For robust, cpo and simpo: the share of pairs taken to be the wrong way round. Default: 0, or 0.1 for robust."""
    simpo_margin: float = Field(None, ge=0, validate_default=True)
    """The lead in reward that simpo asks of the chosen reply. Default: 0.5."""

    @classmethod
    def defaults_under(cls, stored: Mapping[str, Any], choice: str) -> dict[str, Any]:
        if choice != "loss":
            return super().defaults_under(stored, choice)
        mix = str(stored.get("loss"))
        return {name: own if loss in mix else usual for name, (loss, own, usual) in _DEFAULTS_BY_LOSS.items()}

    @property
    def is_reference_free(self) -> bool:
        return any(name in WITHOUT_REFERENCE for name in self.loss)

    @field_validator(*_DEFAULTS_BY_LOSS, mode="before")
    @classmethod
    def _default_suits_the_loss(cls, value: object, info: ValidationInfo) -> object:
        if value is not None:
            return value
        loss, own, usual = _DEFAULTS_BY_LOSS[str(info.field_name)]
        return own if loss in info.data.get("loss", ()) else usual

    @model_validator(mode="after")
    def _options_suit_the_loss(self) -> Self:
        ranking = [name for name in self.loss if name != "sft"]
        if self.is_reference_free and len(ranking) > 1:
            raise ValueError(
                f"--loss mixes {' and '.join(ranking)}, which define the reward and --beta differently: "
                "orpo, cpo and simpo can each be mixed only with sft"
            )
        if self.label_smoothing and not self.loss.keys() & _SMOOTHED:
            raise ValueError(
                f"--label-smoothing has no part in {_write_mix(self.loss)}: set it to 0, or use --loss robust, "
                "cpo or simpo"
            )
        if self.simpo_margin and "simpo" not in self.loss:
            raise ValueError(f"--simpo-margin has no part in {_write_mix(self.loss)}: set it to 0, or use --loss simpo")
        return self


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


METHOD = Method(
    "Tune a model on pairs of a chosen and a rejected reply.",
    DpoSettings,
    Dpo,
    takes="pairs",
    measures={"loss": {"loss", "beta", "label_smoothing", "simpo_margin"}, "accuracy": set()},
)
