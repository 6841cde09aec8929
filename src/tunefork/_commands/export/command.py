"""Merge, write, load again, and compare with the model that was trained."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tunefork._commands.common.provenance import has_other_base
from tunefork._commands.export.card import describe_model, write_card
from tunefork._commands.export.checkpoint import choose_step, load_checkpoint
from tunefork._commands.export.folders import writing_export
from tunefork._commands.export.measuring import (
    Gap,
    PinnedRouting,
    fixed_tokens,
    outputs,
    outputs_if_rounded,
    outputs_without_adapter,
)
from tunefork._commands.export.settings import ExportSettings
from tunefork._commands.export.trained import Trained, load_finished
from tunefork._commands.export.transformers_format import reload_model, size_of_weights, write_model
from tunefork._commands.export.upcast import Upcast, merged_as
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.terminal import say, warn
from tunefork._devices import Device, Precision, choose_device, return_freed_memory
from tunefork._kernels.nf4 import rounded_as_nf4
from tunefork._models.loading import quiet_transformers
from tunefork._models.quantization.quantize import quantised_layers
from tunefork._models.structure import expert_stacks, has_score_head
from tunefork._runs.folder import Run, run_of_model

_FP32 = Precision("fp32")
_ALWAYS_ROUNDING = 1e-4
# The trial of rounding is one draw, and the export is another.
_TIMES_THE_TRIAL = 4
# In fp32 the arithmetic rounds as much as the weights do, and a merged model does other arithmetic.
_TIMES_THE_TRIAL_IN_FP32 = 32
# A gap of more than this share of the adapter's effect blurs the update.
_BLURRING_SHARE = 0.1


@dataclass(frozen=True)
class _Expected:
    """All that is measured before the merge."""

    tokens: Tensor
    outputs: Tensor
    routing: PinnedRouting
    # None without an adapter.
    effect: Gap | None
    precision: Choice[Precision]
    limit: float


def export(origin: Path, settings: ExportSettings) -> dict[str, Any]:
    run = _find_run(origin, settings)
    step = choose_step(run, settings.checkpoint) if run else None
    device = choose_device(settings.device).value
    with device.in_use(), quiet_transformers(), writing_export(settings.out) as folder:
        try:
            if run and step is not None:
                trained = load_checkpoint(run, step, settings, device)
            else:
                trained = load_finished(origin, settings, device)
                if run and has_other_base(run.info, trained.source):
                    raise RefusedError(
                        f"The base model {trained.source.base} has changed since the run. Put the original back."
                    )
            source, description = trained.source, describe_model(trained, run)
            is_reward_model = has_score_head(trained.model)
            expected = _merge_and_save(trained, settings, device, folder)
        except RuntimeError as error:
            if device.is_host or not device.is_out_of_memory(error):
                raise
            raise RunFailedError(f"{device} has no room for even one layer. Pass --device cpu.") from error
        # The one model must be gone before the other loads, and its modules refer to each other.
        del trained
        gc.collect()
        return_freed_memory()
        say("Loading the export to check it.")
        exported = reload_model(folder, source, is_reward_model)
        with expected.routing:
            gap = Gap.between(outputs(exported, expected.tokens), expected.outputs)
        del exported  # It maps the files, which are about to be renamed.
        result = {
            "out": str(settings.out),
            "step": step or (run.info["steps"] if run else None),
            "bytes": size_of_weights(folder),
            "compared": "scores" if is_reward_model else "logits",
            **_judge(gap, expected),
        }
        write_card(folder, description, run, result)
    return result


def _find_run(origin: Path, settings: ExportSettings) -> Run | None:
    """None for an adapter that stands alone."""
    if run := run_of_model(origin):
        return run
    if not (origin / "adapter_config.json").is_file():
        raise RefusedError(f"{origin} holds no run and no adapter. Name the folder that a run's --out made.")
    if settings.checkpoint is not None:
        raise RefusedError(f"{origin} is an adapter, and only a run has checkpoints. Leave out --checkpoint.")
    return None


def _merge_and_save(trained: Trained, settings: ExportSettings, device: Device, folder: Path) -> _Expected:
    upcast = _upcast_for(trained)
    expected = _measure(trained, upcast, settings)
    say(f"Merging on {device}, and writing in {expected.precision.value}.")
    model = merged_as(expected.precision.value.dtype, trained.model, upcast, device)
    write_model(model, trained, folder)
    return expected


def _upcast_for(trained: Trained) -> Upcast:
    """A QLoRA adapter has learned to suit the rounded weights, so those are what it is merged into."""
    if not trained.is_quantised:
        return Tensor.float
    layers = [trained.model.get_submodule(name) for name in quantised_layers(trained.model, trained.is_legacy)]
    is_transposed = {layer.weight: isinstance(layer, Conv1D) for layer in layers}
    if not trained.is_legacy:
        is_transposed |= {getattr(module, name): False for module, name in expert_stacks(trained.model).values()}

    def upcast(weight: Tensor) -> Tensor:
        fp32 = weight.float()
        if weight not in is_transposed:
            return fp32
        return rounded_as_nf4(fp32.T).T.contiguous() if is_transposed[weight] else rounded_as_nf4(fp32)

    return upcast


def _measure(trained: Trained, upcast: Upcast, settings: ExportSettings) -> _Expected:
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

    if settings.dtype == "auto":
        precision = Choice(trained.stored, f"as the {'base' if has_adapter else 'trained'} model is stored")
    else:
        precision = Choice(Precision(settings.dtype), ASKED_FOR)
    rounding = trial(precision.value)
    may_upcast = settings.dtype == "auto" and precision.value != _FP32
    if may_upcast and effect and not rounding.rms <= _BLURRING_SHARE * effect.rms:
        reason = f"rounding to {precision.value} would cost over {_BLURRING_SHARE:.0%} of the adapter's effect"
        precision, rounding = Choice(_FP32, reason), trial(_FP32)
    times = _TIMES_THE_TRIAL_IN_FP32 if precision.value == _FP32 else _TIMES_THE_TRIAL
    limit = max(_ALWAYS_ROUNDING, times * rounding.largest)
    return _Expected(tokens, wanted, routing, effect, precision, limit)


def _judge(gap: Gap, expected: _Expected) -> dict[str, Any]:
    precision, effect = expected.precision.value, expected.effect
    # Written so that a gap which is not a number fails.
    if not gap.largest <= expected.limit < float("inf"):
        way_out = "Try --device cpu" if precision == _FP32 else "Try --dtype fp32"
        raise RunFailedError(
            f"The export's outputs differ from the trained model's by {gap.largest:.2e}, and rounding to {precision} "
            f"explains at most {expected.limit:.2e}. Nothing was written. {way_out}, or use the run as it is."
        )
    share = gap.rms / effect.rms if effect and effect.rms else None
    if share and share > _BLURRING_SHARE and precision != _FP32:
        warn(f"Rounding to {precision} costs {share:.0%} of the adapter's effect. --dtype fp32 keeps all of it.")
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
