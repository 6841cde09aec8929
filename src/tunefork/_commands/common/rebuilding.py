"""A run's model as it was at a checkpoint: built as a resumed run builds it, and given the checkpoint's weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunefork._commands.common import provenance
from tunefork._commands.common.inputs import read_inputs
from tunefork._commands.common.origin import stored_settings
from tunefork._config import ADAPTERS
from tunefork._core.errors import RefusedError, first_line
from tunefork._devices import Cpu, Device, Precision
from tunefork._models.adapters.building import load_trainable_model
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.loading import quiet_transformers
from tunefork._models.saving import save_model
from tunefork._models.source import ModelSource, mark_as_quantised
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import Run, checkpoints_of
from tunefork._training.checkpoints import verified


def rebuild(
    run: Run, step: int, base: str | None, trusts: bool, device: Device, holding: Callable[[ModelSource], Precision]
) -> tuple[Any, ModelSpec]:
    """On the host, and not quantised. `holding` gives the precision of the weights under an adapter."""
    info, method = run.info, METHODS[run.info["method"]]
    # The run's own leave to run remote code is not taken on trust.
    settings = method.settings.model_validate(stored_settings(run, base) | {"trust_remote_code": trusts})
    folder = checkpoints_of(run)[step]
    try:
        checkpoint = verified(folder)
    except (OSError, ValueError) as error:
        raise RefusedError(f"{folder} is damaged ({first_line(error)}). Choose another --checkpoint.") from None
    # The data decides the template, the stop tokens and which tokens' rows train.
    inputs = read_inputs(settings, method.takes_under(settings), settings.new_tokens, tools=info.get("tools"))
    provenance.refuse_changed_inputs(info, provenance.describe_inputs(info["method"], settings, inputs), settings)
    precision = holding(inputs.source)
    spec = ModelSpec(
        inputs.source,
        settings.model_copy(update={"quantize": "none"}),
        inputs.dataset,
        device,
        Precision("fp32") if settings.adapter == "none" else precision,
        score_head=method.takes == "whole_pairs",
        notes=info["adapter"],
        has_checkpoint=True,
    )
    model = load_trainable_model(spec)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = checkpoint.read(f"weight.{name}").view(weight.shape)
    return model, spec


def save_checkpoint_as_model(run: Run, step: int, base: str | None, trusts: bool, folder: Path) -> None:
    """As the run would have written `model/`. Half precision serves for a base of which nothing is saved."""
    precision = Precision("fp32" if ADAPTERS[run.config["adapter"]].saves_frozen_weights else "bf16")
    with quiet_transformers():
        model, spec = rebuild(run, step, base, trusts, Cpu(), lambda _: precision)
        save_model(model, spec.source, spec.data.stop_ids, folder)
    if run.config["quantize"] == "nf4":
        mark_as_quantised(folder, spec.notes["legacy_layers"])
