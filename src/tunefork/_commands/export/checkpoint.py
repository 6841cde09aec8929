"""A run's model as it was at a checkpoint: built as a resumed run builds it, and given the checkpoint's weights."""

import math

from tunefork._commands.common import provenance
from tunefork._commands.common.inputs import read_inputs
from tunefork._commands.common.origin import stored_settings
from tunefork._commands.export.settings import ExportSettings
from tunefork._commands.export.trained import Trained, refuse_replacing_base, stored_precision, unmergeable
from tunefork._config import ADAPTERS
from tunefork._core.errors import RefusedError, first_line
from tunefork._devices import Device, Precision
from tunefork._models.adapters.building import load_trainable_model
from tunefork._models.adapters.spec import ModelSpec
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import CHECKPOINTS, Run
from tunefork._training.checkpoints import verified


def choose_step(run: Run, wanted: int | str | None) -> int | None:
    """The checkpoint to export; None stands for the finished run's model."""
    names = (path.name.removeprefix("step-") for path in (run.path / CHECKPOINTS).glob("step-*"))
    kept = sorted(int(name) for name in names if name.isdecimal())
    final = run.info["steps"] if run.model_path.is_dir() else None
    if wanted == "best":
        wanted = _best_step(run)
    if final is not None and wanted in (None, "last", final):
        return None
    if not kept and final is None:
        raise RefusedError(f"The run in {run.path} has no model and no checkpoint yet. Let it go on, or resume it.")
    if wanted is None:
        raise RefusedError(f"The run in {run.path} did not finish. Resume it, or pass --checkpoint last.")
    if wanted == "last":
        return kept[-1]
    if wanted not in kept:
        steps = ", ".join(map(str, sorted({*kept, final or kept[-1]})))
        raise RefusedError(f"The run in {run.path} did not keep step {wanted}. Give --checkpoint one of {steps}.")
    return int(wanted)


def _best_step(run: Run) -> int:
    evaluations = [line for line in run.metrics if line["split"] == "eval" and line["step"]]
    losses = {line["step"]: loss for line in evaluations if isinstance(loss := line.get("loss"), float | int)}
    if not (finite := [step for step, loss in losses.items() if math.isfinite(loss)]):
        raise RefusedError(f"The run in {run.path} has no held-out loss to choose the best by. Use --checkpoint last.")
    return min(finite, key=losses.__getitem__)


def load_checkpoint(run: Run, step: int, export: ExportSettings, device: Device) -> Trained:
    info, method = run.info, METHODS[run.info["method"]]
    # The run's own leave to run remote code is not taken on trust.
    stored_values = stored_settings(run, export.base)
    settings = method.settings.model_validate(stored_values | {"trust_remote_code": export.trust_remote_code})
    if not ADAPTERS[settings.adapter].is_mergeable:
        raise unmergeable(run.path, settings.adapter.upper())
    folder = run.path / CHECKPOINTS / f"step-{step}"
    try:
        checkpoint = verified(folder)
    except (OSError, ValueError) as error:
        raise RefusedError(f"{folder} is damaged ({first_line(error)}). Choose another --checkpoint.") from None
    # The data decides the template, the stop tokens and which tokens' rows train.
    inputs = read_inputs(settings, method.takes, settings.new_tokens)
    provenance.refuse_changed_inputs(info, provenance.describe_inputs(info["method"], settings, inputs), settings)
    source = inputs.source
    refuse_replacing_base(export, source)
    stored = Precision("fp32") if settings.adapter == "none" else stored_precision(source, export)
    unquantised = settings.model_copy(update={"quantize": "none"})
    score_head = method.takes == "whole_pairs"
    spec = ModelSpec(
        source,
        unquantised,
        inputs.dataset,
        device,
        stored,
        score_head=score_head,
        notes=info["adapter"],
        has_checkpoint=True,
    )
    model = load_trainable_model(spec)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = checkpoint.read(f"weight.{name}").view(weight.shape)
    return Trained(
        model, source, stored, inputs.dataset.stop_ids, settings.quantize == "nf4", spec.notes["legacy_layers"]
    )
