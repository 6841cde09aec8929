"""Merge, write, load again, and compare with the model that was trained."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.files import recover_from_kill, sole_writer
from tunefork._core.terminal import say
from tunefork._devices import Device, choose_device, return_freed_memory
from tunefork._export.card import describe_model, serving_commands, write_card
from tunefork._export.merging import FP32, judge, measure, merge, upcast_for
from tunefork._export.settings import ExportSettings
from tunefork._export.trained import Trained, load_checkpoint, load_finished, reload_model
from tunefork._job.inputs import origins_of
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.stored import choose_step, training_of
from tunefork._models.loading import quiet_transformers
from tunefork._models.saving import save_model
from tunefork._models.source import open_model_source
from tunefork._models.structure import has_score_head
from tunefork._runs.folder import EARLIER_MODELS, Run, model_step, run_of_model
from tunefork._runs.outputs import OutputFolder


@dataclass(frozen=True)
class _Job:
    origin: Path
    settings: ExportSettings
    device: Device
    folder: Path
    # A format loads the model itself, so that it can also let go of it.
    load: Callable[[], Trained]


def write_export(origin: Path, settings: ExportSettings) -> dict[str, Any]:
    run = _find_run(origin, settings)
    step = choose_step(run, settings.checkpoint) if run else None
    made_from = origins_of([str(origin), *filter(None, [settings.base])])
    device = choose_device(settings.device).value

    description: dict[str, Any] = {}

    def load() -> Trained:
        if run and step is not None:
            trained = load_checkpoint(run, step, settings, device)
        else:
            trained = load_finished(origin, settings, device)
        description.update(describe_model(trained, run))
        return trained

    with device.in_use(), quiet_transformers(), _writing(settings, made_from) as folder:
        try:
            measured = _FORMATS[settings.format](_Job(origin, settings, device, folder, load))
        except RuntimeError as error:
            if device.is_host or not device.is_out_of_memory(error):
                raise
            raise RunFailedError(f"{device} has no room for even one layer. Pass --device cpu.") from error
        weights = [*folder.glob("*.safetensors"), *folder.glob("*.gguf")]
        for path in weights:
            # safetensors lets only the owner read its files, and a server may run as another user.
            path.chmod(folder.stat().st_mode & 0o666)
        result = {
            "out": str(settings.out),
            "format": settings.format,
            "step": step or (_step_of(origin, run) if run else None),
            "bytes": sum(path.stat().st_size for path in weights),
            "compared": description["compared"],
            **measured,
        }
        write_card(folder, description, run, result)
    return result | {
        "serve": serving_commands(result, description["served_base"]),
        "prompt_template": description["prompt_template"],
    }


@contextmanager
def _writing(settings: ExportSettings, made_from: list[Path]) -> Iterator[Path]:
    """An empty folder, which becomes --out if the block ends well. Until then --out stays as it is."""
    out = settings.out.resolve()
    try:
        with sole_writer(out):
            recover_from_kill(out)
            (output := OutputFolder(out, "export")).refuse_unfit(made_from, settings.overwrite)
            with output.writing_whole(made_from) as folder:
                yield folder
    except OSError as error:
        raise RunFailedError(f"Cannot write the export to {out}: {first_line(error)}") from None


def _as_transformers(job: _Job) -> dict[str, Any]:
    trained = job.load()
    source, is_reward_model = trained.source, has_score_head(trained.model)
    model, expected = merge(trained, job.settings, job.device)
    save_model(model, source, trained.prompt_format, job.folder)
    del trained, model
    _free_model()
    return judge(reload_model(job.folder, source, is_reward_model), expected)


def _as_adapter(job: _Job) -> dict[str, Any]:
    trained = job.load()
    if not hasattr(trained.model, "peft_config"):
        raise RefusedError(f"{job.origin} trained every weight, and has no adapter. Leave out --format adapter.")
    expected = measure(trained, upcast_for(trained), "fp32")
    save_model(trained.model, trained.source, trained.prompt_format, job.folder)
    del trained
    _free_model()
    again = load_finished(job.folder, job.settings.model_copy(update={"base": None}), job.device)
    return judge(again.model, expected, upcast_for(again))


def _as_gguf(job: _Job) -> dict[str, Any]:
    from tunefork._export.gguf.writing import GgufExport

    settings, training = job.settings, training_of(str(job.origin), job.settings.base)
    plan = partial(GgufExport, trained=training.settings if training else None, origin=job.origin)
    planned = None
    if settings.checkpoint is None:  # A checkpoint's tokenizer is known only with its weights.
        named = ModelSettings(model=str(job.origin), base=settings.base, trust_remote_code=settings.trust_remote_code)
        source = open_model_source(named)
        planned = plan(source, PromptFormat.saved_with(source))
    trained = job.load()
    planned = planned or plan(trained.source, trained.prompt_format)
    # Merging in bf16 would round twice.
    dtype = "fp32" if trained.stored == FP32 else "fp16"
    model, expected = merge(trained, settings.model_copy(update={"dtype": dtype}), job.device)
    return judge(model, expected, in_fp32="--format transformers") | planned.write(
        model, job.folder, settings.quantize or "f16"
    )


_FORMATS = {"transformers": _as_transformers, "adapter": _as_adapter, "gguf": _as_gguf}


def _step_of(model: Path, run: Run) -> int | None:
    earlier = re.match(r"step-(\d+)", model.name) if model.parent.name == EARLIER_MODELS else None
    return int(earlier[1]) if earlier else model_step(run)


def _free_model() -> None:
    """The trained model must be freed before the export loads, and its modules form reference cycles."""
    gc.collect()
    return_freed_memory()
    say("Loading the export to check it.")


def _find_run(origin: Path, settings: ExportSettings) -> Run | None:
    """None for an adapter that stands alone."""
    if run := run_of_model(origin):
        return run
    if not (origin / "adapter_config.json").is_file():
        raise RefusedError(f"{origin} holds no run and no adapter. Name the folder that a run's --out made.")
    if settings.checkpoint is not None:
        raise RefusedError(f"{origin} is an adapter, and only a run has checkpoints. Leave out --checkpoint.")
    return None
