"""Merging an adapter into its base, and judging a model against the one that was trained."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tunefork._config.settings import PrecisionName
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RunFailedError
from tunefork._core.phases import phase
from tunefork._core.terminal import say, warn
from tunefork._devices import Device, Precision
from tunefork._export.measuring import (
    Gap,
    PinnedRouting,
    Upcast,
    fixed_tokens,
    merged_as,
    outputs,
    outputs_if_rounded,
    outputs_without_adapter,
)
from tunefork._export.trained import Trained
from tunefork._kernels.nf4 import rounded_as_nf4
from tunefork._models.nf4 import quantised_layers
from tunefork._models.structure import expert_stacks

FP32 = Precision("fp32")
_ALWAYS_ROUNDING = 1e-4
# The trial of rounding is one draw, and the export is another.
_TIMES_THE_TRIAL = 4
# In fp32 the arithmetic rounds as much as the weights do, and a merged model does other arithmetic.
_TIMES_THE_TRIAL_IN_FP32 = 32
# A gap of more than this share of the adapter's effect blurs the update.
_BLURRING_SHARE = 0.1


@dataclass(frozen=True)
class Start:
    """The outputs of the model that a run began with, where switching off an adapter does not give that model."""

    tokens: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, model: Trained) -> "Start":
        tokens = fixed_tokens(model.model, model.source)
        return cls(tokens, outputs(model.model, tokens, upcast_for(model)))


@dataclass(frozen=True)
class Expected:
    """All that is measured before the merge."""

    tokens: Tensor
    outputs: Tensor
    routing: PinnedRouting
    # The smaller of the adapter's effect and that of the run's last stage. None where neither was measured.
    effect: Gap | None
    effect_of: str
    precision: Choice[Precision]
    limit: float


@dataclass(frozen=True)
class Storage:
    """How the weights are to be stored, unless `may_upcast` and that would blur the update."""

    precision: Choice[Precision]
    may_upcast: bool

    @classmethod
    def asked(cls, name: PrecisionName) -> "Storage":
        return cls(Choice(Precision(name), ASKED_FOR), may_upcast=False)

    @classmethod
    def automatic(cls, precision: Precision, reason: str) -> "Storage":
        return cls(Choice(precision, reason), may_upcast=precision != FP32)


def merge(trained: Trained, dtype: Precision, device: Device) -> Any:
    say(f"Merging on {device}, in {dtype}.")
    return merged_as(dtype.dtype, trained.model, upcast_for(trained), device, trained.scratch)


def upcast_for(trained: Trained) -> Upcast:
    """A QLoRA adapter has learned to suit the rounded weights, so those are what it is merged into."""
    if not trained.is_quantised:
        return Tensor.float
    layers = [trained.model.get_submodule(name) for name in quantised_layers(trained.model, trained.source.unquantised)]
    is_transposed = {layer.weight: isinstance(layer, Conv1D) for layer in layers}
    if "experts" not in trained.source.unquantised:
        is_transposed |= {getattr(module, name): False for module, name in expert_stacks(trained.model).values()}

    def upcast(weight: Tensor) -> Tensor:
        fp32 = weight.float()
        if weight not in is_transposed:
            return fp32
        return rounded_as_nf4(fp32.T).T.contiguous() if is_transposed[weight] else rounded_as_nf4(fp32)

    return upcast


@phase("measuring the trained model")
def measure(trained: Trained, storage: Storage, start: Start | None = None) -> Expected:
    model, tokens, upcast = trained.model, fixed_tokens(trained.model, trained.source), upcast_for(trained)
    routing = PinnedRouting()
    with routing:
        wanted = outputs(model, tokens, upcast)
    if not wanted.isfinite().all():
        raise RunFailedError("The trained model's outputs are not finite. Export an earlier --checkpoint.")
    has_adapter = hasattr(model, "peft_config")
    effect = Gap.between(outputs_without_adapter(model, tokens, upcast), wanted) if has_adapter else None
    effect_of = "the adapter"
    if start:
        now = wanted if start.tokens.equal(tokens) else outputs(model, start.tokens, upcast)
        stage = Gap.between(now[..., : start.outputs.shape[-1]], start.outputs)  # The run may have added tokens.
        if stage.largest > _ALWAYS_ROUNDING and (not effect or stage.rms < effect.rms):
            effect, effect_of = stage, "the last stage"

    def trial(precision: Precision) -> Gap:
        with routing:
            return Gap.between(outputs_if_rounded(model, tokens, upcast, precision.dtype), wanted)

    precision = storage.precision
    rounding = trial(precision.value)
    # Written so that an overflow, which is not a number, counts.
    if storage.may_upcast and not rounding.rms <= (_BLURRING_SHARE * effect.rms if effect else float("inf")):
        reason = f"rounding to {precision.value} would cost over {_BLURRING_SHARE:.0%} of {effect_of}'s effect"
        precision, rounding = Choice(FP32, reason), trial(FP32)
    times = _TIMES_THE_TRIAL_IN_FP32 if precision.value == FP32 else _TIMES_THE_TRIAL
    limit = max(_ALWAYS_ROUNDING, times * rounding.largest)
    return Expected(tokens, wanted, routing, effect, effect_of, precision, limit)


@phase("checking the export")
def judge(
    model: Any, expected: Expected, upcast: Upcast = Tensor.float, in_fp32: str = "--dtype fp32"
) -> dict[str, Any]:
    """`in_fp32` are the options that would store fp32."""
    with expected.routing:
        gap = Gap.between(outputs(model, expected.tokens, upcast), expected.outputs)
    precision, effect = expected.precision.value, expected.effect
    # Written so that a gap which is not a number fails.
    if not gap.largest <= expected.limit < float("inf"):
        way_out = "Try --device cpu" if precision == FP32 else f"Try {in_fp32}"
        raise RunFailedError(
            f"The export's outputs differ from the trained model's by {gap.largest:.2e}, and rounding to {precision} "
            f"explains at most {expected.limit:.2e}. Nothing was written. {way_out}, or use the run as it is."
        )
    share = _share_of_effect(gap, expected, precision.name, in_fp32)
    return {
        "dtype": precision.name,
        "dtype_reason": expected.precision.reason,
        "tokens": expected.tokens.numel(),
        "gap": gap.largest,
        "limit": expected.limit,
        "rms_gap": gap.rms,
        "rms_effect": effect.rms if effect else None,
        "effect_of": expected.effect_of if effect else None,
        "share_of_effect": share,
    }


def cost_of(model: Any, expected: Expected, rounded: Upcast, kind: str) -> dict[str, Any]:
    """What a GGUF type's rounding costs, as `judge` gives it."""
    with expected.routing:
        gap = Gap.between(outputs(model, expected.tokens, rounded), expected.outputs)
    return {"rms_gap": gap.rms, "share_of_effect": _share_of_effect(gap, expected, kind, "--quantize f32")}


def _share_of_effect(gap: Gap, expected: Expected, kind: str, in_fp32: str) -> float | None:
    share = gap.rms / expected.effect.rms if expected.effect and expected.effect.rms else None
    if share and share > _BLURRING_SHARE and kind != "fp32":
        warn(f"Rounding to {kind} costs {share:.0%} of {expected.effect_of}'s effect. {in_fp32} keeps all of it.")
    return share
