"""A run's model as it was at a checkpoint: built as a resumed run builds it, and given the checkpoint's weights."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import yaml

from tunefork._config import ADAPTERS, TrainSettings
from tunefork._config.inference import CheckpointSettings
from tunefork._config.settings import FUNCTION_SETTINGS
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._core.sequences import OutputKind
from tunefork._core.terminal import say
from tunefork._job.inputs import Inputs, of_model
from tunefork._job.job import open_job
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.stored import choose_step, named_checkpoint, stored_settings, trained_records
from tunefork._job.tokenised import add_named_tokens, tokenise
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import CONFIG, MODEL_FOLDER, RECORD, TRAINED_RECORDS, Run, checkpoints_of, run_of_model

if TYPE_CHECKING:
    from tunefork._devices import Device, Precision
    from tunefork._models.source import ModelSource

S = TypeVar("S", bound=CheckpointSettings)


class Rebuilt(NamedTuple):
    # On the host, and not quantised.
    model: Any
    source: "ModelSource"
    prompt_format: PromptFormat
    precision: "Precision"


@contextmanager
def at_checkpoint(settings: S) -> Iterator[S]:
    """The settings with a model that loads as any other. A checkpoint becomes a finished run in a temporary folder."""
    path, wanted = named_checkpoint(Path(settings.model), settings.checkpoint)
    run = run_of_model(path)
    if wanted is not None and not run:
        raise RefusedError(f"{settings.model} is no run, and only a run has checkpoints. Leave out --checkpoint.")
    if not run or wanted is None or (step := choose_step(run, wanted)) is None:
        yield settings if path == Path(settings.model) else settings.model_copy(update={"model": str(path)})
        return
    with phase("loading the libraries"), importing():
        from tunefork._devices import Cpu, Precision
        from tunefork._models.loading import quiet_transformers
        from tunefork._models.saving import save_model

    say(f"Using the checkpoint of step {step}.")
    # Half precision serves for a base of which nothing is saved.
    precision = Precision("fp32" if ADAPTERS[run.config["adapter"]].saves_frozen_weights else "bf16")
    with tempfile.TemporaryDirectory(prefix="tunefork-") as name:
        info = run.info
        info["inputs"].append({"setting": "model", "kind": "origin", "location": str(run.path.absolute())})
        Path(name, RECORD).write_text(json.dumps(info))
        Path(name, CONFIG).write_text(yaml.safe_dump(stored_settings(run, settings.base) | {"out": None}))
        np.save(Path(name, TRAINED_RECORDS), trained_records(str(run.path)))
        with phase("reading the checkpoint"), quiet_transformers():
            rebuilt = rebuild(run, step, settings.base, settings.trust_remote_code, Cpu(), lambda _: precision)
            save_model(*rebuilt[:3], Path(name, MODEL_FOLDER))
        del rebuilt
        yield settings.model_copy(update={"model": name, "base": None})


def rebuild(
    run: Run,
    step: int,
    base: str | None,
    trust_remote_code: bool,
    device: "Device",
    precision_for: Callable[["ModelSource"], "Precision"],
    scratch: Path | None = None,
) -> Rebuilt:
    """`precision_for` gives the precision of the weights under an adapter. `scratch` is `load_trainable_model`'s."""
    from tunefork._devices import Precision
    from tunefork._models.adapters.building import load_trainable_model
    from tunefork._models.adapters.spec import ModelSpec
    from tunefork._models.paging import page_out
    from tunefork._models.structure import decoder_layers
    from tunefork._training.checkpoints import verified

    info, method = run.info, METHODS[run.info["method"]]
    # Ignore the stored `trust_remote_code`: the run folder may come from someone else.
    settings = method.settings.model_validate(stored_settings(run, base) | {"trust_remote_code": trust_remote_code})
    folder = checkpoints_of(run)[step]
    try:
        checkpoint = verified(folder)
    except (OSError, ValueError) as error:
        raise RefusedError(f"{folder} is damaged ({first_line(error)}). Choose another --checkpoint.") from None
    if stored := checkpoint.state["prompt_format"]:
        prompt_format = PromptFormat.model_validate(stored)
        source = _source_as_trained(settings, prompt_format, info)
    else:
        source, prompt_format = _from_the_data(settings, info)
    if changes := Inputs([*of_model("model", settings.model, source)]).changed_since(Inputs.from_json(info["inputs"])):
        raise RefusedError(f"{changes[0]} is not what this run began with. Put the original back.")

    source = replace(
        source, head=prompt_format.head, quantize=settings.quantize, unquantised=info["adapter"].get("unquantised", ())
    )
    precision = precision_for(source)
    precision = Precision("fp32") if settings.adapter == "none" else precision
    whole = settings.model_copy(update={"quantize": "none"})
    score_head = method.head is OutputKind.SCORE
    model = load_trainable_model(
        ModelSpec(
            source, whole, None, device, precision, score_head=score_head, notes=info["adapter"], has_checkpoint=True
        ),
        scratch,
    )
    unread = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
    for module in (*decoder_layers(model), model):
        for weight in filter(unread.__contains__, module.parameters()):
            weight.data = checkpoint.read(f"weight.{unread.pop(weight)}").view(weight.shape)
        if scratch and module is not model:
            page_out(module, scratch)
    return Rebuilt(model, source, prompt_format, precision)


def _source_as_trained(settings: TrainSettings, prompt_format: PromptFormat, info: dict[str, Any]) -> "ModelSource":
    from tunefork._models.source import open_model_source

    settings = settings.model_copy(update={"chat_template": None})  # The format has its text.
    source = open_model_source(settings)
    add_named_tokens(source, settings)
    source.tokenizer.chat_template = prompt_format.chat_template or source.tokenizer.chat_template
    if source.processor:
        source.processor.is_in_use = any(each["kind"] == "images" for each in info["inputs"])
    return replace(source, vocabulary_size=prompt_format.vocabulary_size or source.vocabulary_size)


def _from_the_data(settings: TrainSettings, info: dict[str, Any]) -> tuple["ModelSource", PromptFormat]:
    """For a checkpoint without a prompt format. None of the run's functions is imported: the stored schemas serve."""
    takes = METHODS[info["method"]].takes_under(settings)
    reading = settings.model_copy(update=dict.fromkeys(FUNCTION_SETTINGS))
    job = tokenise(
        open_job(reading, takes, PromptFormat.model_validate(info["prompt_format"])), takes, settings.new_tokens
    )
    return job.source, job.prompt_format
