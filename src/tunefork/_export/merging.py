"""Merging an adapter into its base, and judging a model against the one that was trained."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tunefork._config.settings import PrecisionName
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RunFailedError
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
from tunefork._export.settings import ExportSettings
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
class Expected:
    """All that is measured before the merge."""

    tokens: Tensor
    outputs: Tensor
    routing: PinnedRouting
    # None without an adapter.
    effect: Gap | None
    precision: Choice[Precision]
    limit: float


def merge(trained: Trained, settings: ExportSettings, device: Device) -> tuple[Any, Expected]:
    upcast = upcast_for(trained)
    expected = measure(trained, upcast, settings.dtype)
    say(f"Merging on {device}, in {expected.precision.value}.")
    return merged_as(expected.precision.value.dtype, trained.model, upcast, device), expected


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


def measure(trained: Trained, upcast: Upcast, dtype: Literal["auto", PrecisionName]) -> Expected:
    model, tokens = trained.model, fixed_tokens(trained.model, trained.source)
    routing = PinnedRouting()
    with routing:
        wanted = outputs(model, tokens, upcast)
    if not wanted.isfinite().all():
        raise RunFailedError("The trained model's outputs are not finite. Export an earlier --checkpoint.")
    has_adapter = hasattr(model, "peft_config")
    effect = Gap.between(outputs_without_adapter(model, tokens, upcast), wanted) if has_adapter else None

    def trial(precision: Precision) -> Gap:
        with routing:
            return Gap.between(outputs_if_rounded(model, tokens, upcast, precision.dtype), wanted)

    if dtype == "auto":
        precision = Choice(trained.stored, f"as the {'base' if has_adapter else 'trained'} model is stored")
    else:
        precision = Choice(Precision(dtype), ASKED_FOR)
    rounding = trial(precision.value)
    may_upcast = dtype == "auto" and precision.value != FP32
    if may_upcast and effect and not rounding.rms <= _BLURRING_SHARE * effect.rms:
        reason = f"rounding to {precision.value} would cost over {_BLURRING_SHARE:.0%} of the adapter's effect"
        precision, rounding = Choice(FP32, reason), trial(FP32)
    times = _TIMES_THE_TRIAL_IN_FP32 if precision.value == FP32 else _TIMES_THE_TRIAL
    limit = max(_ALWAYS_ROUNDING, times * rounding.largest)
    return Expected(tokens, wanted, routing, effect, precision, limit)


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
    share = gap.rms / effect.rms if effect and effect.rms else None
    if share and share > _BLURRING_SHARE and precision != FP32:
        warn(f"Rounding to {precision} costs {share:.0%} of the adapter's effect. {in_fp32} keeps all of it.")
    return {
        "dtype": precision.name,
        "dtype_reason": expected.precision.reason,
        "tokens": expected.tokens.numel(),
        "gap": gap.largest,
        "limit": expected.limit,
        "rms_gap": gap.rms,
        "rms_effect": effect.rms if effect else None,
        "share_of_effect": share,
    }
