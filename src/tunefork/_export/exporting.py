"""Merge, write, load again, and compare with the model that was trained."""

import gc
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from tunefork._config import ModelSettings
from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.files import recover_from_kill, sole_writer
from tunefork._core.phases import phase
from tunefork._core.sequences import OutputKind
from tunefork._core.terminal import say
from tunefork._devices import Device, Precision, choose_device, return_freed_memory
from tunefork._export.base import settle_base
from tunefork._export.card import describe_model, loader_of, write_card
from tunefork._export.merging import FP32, Start, Storage, cost_of, judge, measure, merge
from tunefork._export.serving import adapter_serving, merged_serving, show_in_replies
from tunefork._export.settings import ExportSettings
from tunefork._export.trained import Trained, load_checkpoint, load_finished, load_start, needs_start, reload_model
from tunefork._export.usage import Usage
from tunefork._job.inputs import origins_of
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.stored import Training, choose_step, training_of
from tunefork._models.loading import quiet_transformers
from tunefork._models.saving import save_model
from tunefork._models.source import notes_on_context, open_model_source
from tunefork._models.structure import has_score_head
from tunefork._runs.folder import EARLIER_MODELS, Run, model_step, run_of_model
from tunefork._runs.outputs import OutputFolder


@dataclass(frozen=True)
class _Job:
    origin: Path
    settings: ExportSettings
    device: Device
    folder: Path
    training: Training | None
    # A format loads the model itself, so that it can also let go of it.
    load: Callable[[], Trained]


def write_export(origin: Path, settings: ExportSettings) -> dict[str, Any]:
    run = _find_run(origin, settings)
    step = choose_step(run, settings.checkpoint) if run else None
    made_from = origins_of([str(origin), *filter(None, [settings.base])])
    training, device = training_of(str(origin), settings.base), choose_device(settings.device).value

    if settings.format == "gguf" and training and training.method.head is OutputKind.HEAD:
        raise RefusedError(
            "A classifier, an embedding model or a reranker has no GGUF export. Leave out --format gguf."
        )
    description: dict[str, Any] = {}

    @phase("loading the model")
    def load() -> Trained:
        if run and step is not None:
            trained = load_checkpoint(run, step, settings, device)
        else:
            trained = load_finished(origin, settings)
        description.update(describe_model(trained, run))
        return trained

    with device.in_use(), quiet_transformers(), _writing(settings, made_from) as folder:
        try:
            measured = _FORMATS[settings.format](_Job(origin, settings, device, folder, training, load))
        except RuntimeError as error:
            if device.is_host or not device.is_out_of_memory(error):
                raise
            raise RunFailedError(f"{device} has no room for even one layer. Pass --device cpu.") from error
        weights = [*folder.rglob("*.safetensors"), *folder.glob("*.gguf")]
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
    return result | {"prompt_template": description["prompt_template"]}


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
    asked = None if job.settings.dtype == "auto" else Storage.asked(job.settings.dtype)
    # A full fine-tune stays in fp32, so its effect need not be known.
    is_whole = bool(job.training and job.training.settings.adapter == "none")
    start, asked = (None, asked) if asked or is_whole else _measure_start(job)
    trained = job.load()
    source, is_reward_model = trained.source, has_score_head(trained.model)
    usual = Storage.automatic(trained.stored, f"as the {'trained' if is_whole else 'base'} model is stored")
    expected = measure(trained, asked or usual, start)
    model = merge(trained, expected.precision.value, job.device)
    usage = _save(model, trained, job)
    del trained, model
    _free_model()
    measured = judge(reload_model(job.folder, source, is_reward_model, job.settings), expected)
    if source.head:
        return measured | {"serve": [], "notes": [f"{loader_of(source.head)} loads it."]}
    return measured | merged_serving(job.settings.out, expected.precision.value, usage, is_reward_model)


def _as_adapter(job: _Job) -> dict[str, Any]:
    if job.training and job.training.settings.adapter == "none":
        raise RefusedError(f"{job.origin} trained every weight, and has no adapter. Leave out --format adapter.")
    start, asked = _measure_start(job)
    trained = job.load()
    half = Storage.automatic(Precision("bf16") if trained.stored == FP32 else trained.stored, "as engines serve it")
    served = measure(trained, asked or half, start)
    # The adapter is stored in fp32, so only a rounded base that goes with it can add a gap.
    expected = served if trained.is_quantised else measure(trained, Storage.asked("fp32"), start)
    usage = _save(trained.model, trained, job)
    base = settle_base(trained, served.precision.value, job.folder, job.settings.out, job.device)
    del trained
    _free_model()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*base_model_name_or_path")  # The base is not in its final place yet.
        again = load_finished(job.folder, job.settings.model_copy(update={"base": base.for_loading}))
    serving = adapter_serving(job.folder, job.settings.out, served.precision.value, usage)
    measured = judge(again.model, expected, in_fp32="--format transformers --dtype fp32")
    return measured | serving | {"notes": [*base.notes, *notes_on_context(again.source), *serving["notes"]]}


def _as_gguf(job: _Job) -> dict[str, Any]:
    from tunefork._export.gguf.quantizing import WITHOUT_LLAMA_CPP, rounded_as
    from tunefork._export.gguf.writing import GgufExport

    settings, kind, planned = job.settings, job.settings.quantize, None
    if settings.checkpoint is None:  # A checkpoint's tokenizer is known only with its weights.
        named = ModelSettings(model=str(job.origin), base=settings.base, trust_remote_code=settings.trust_remote_code)
        source = open_model_source(named)
        planned = GgufExport(Usage(source, PromptFormat.saved_with(source), job.training), settings.out)
    start, asked = (None, None) if kind == "f32" else _measure_start(job)
    asked = Storage.asked("fp32" if kind == "f32" else "fp16") if kind else asked
    trained = job.load()
    planned = planned or GgufExport(Usage(trained.source, trained.prompt_format, job.training), settings.out)
    usual = Storage.automatic(Precision("fp16"), "the usual type, and it keeps the run's effect")
    expected = measure(trained, asked or usual, start)
    precision = expected.precision.value
    # The file holds vectors in fp32, so an fp32 model is rounded only as it is written.
    model = merge(trained, FP32 if trained.stored == FP32 else precision, job.device)

    def as_written(weight: Tensor) -> Tensor:
        return (weight.to(precision.dtype) if weight.ndim > 1 else weight).float()

    measured = judge(model, expected, as_written, in_fp32="--quantize f32")
    if kind and kind not in ("f16", "f32"):
        # llama-quantize mixes types by rules of its own, so only llama.cpp's check can measure those files.
        unknown = dict.fromkeys(["rms_gap", "share_of_effect"])
        rounding = partial(rounded_as, kind)
        measured |= cost_of(model, expected, rounding, kind) if kind in WITHOUT_LLAMA_CPP else unknown
    return measured | planned.write(model, job.folder, kind or ("f32" if precision == FP32 else "f16"))


def _measure_start(job: _Job) -> tuple[Start | None, Storage | None]:
    """The outputs of the model that the run began with, or else the storage that is safe without them."""
    # A run may have begun with another head, or with none.
    if not (job.training and needs_start(job.training)) or job.training.method.head is OutputKind.HEAD:
        return None, None
    say("Loading the model that the run began with, to measure the run's own effect.")
    model = load_start(job.training, job.settings)
    is_comparable = model and has_score_head(model.model) == (job.training.method.head is OutputKind.SCORE)
    start, is_gone = Start.of(model) if model and is_comparable else None, not model
    del model
    _collect()
    safe = Storage.automatic(FP32, "the run's effect is unknown, since the model that it began with is gone")
    return start, safe if is_gone else None


def _save(model: Any, trained: Trained, job: _Job) -> Usage:
    usage = Usage(trained.source, trained.prompt_format, job.training)
    labels = [] if has_score_head(model) else trained.source.tokenizer.convert_ids_to_tokens(usage.label_ids)
    save_model(model, trained.source, trained.prompt_format, job.folder)
    show_in_replies(job.folder, labels)
    return usage


_FORMATS = {"transformers": _as_transformers, "adapter": _as_adapter, "gguf": _as_gguf}


def _step_of(model: Path, run: Run) -> int | None:
    earlier = re.match(r"step-(\d+)", model.name) if model.parent.name == EARLIER_MODELS else None
    return int(earlier[1]) if earlier else model_step(run)


def _free_model() -> None:
    _collect()
    say("Loading the export to check it.")


def _collect() -> None:
    """One model must be freed before the next loads, and its modules form reference cycles."""
    gc.collect()
    return_freed_memory()


def _find_run(origin: Path, settings: ExportSettings) -> Run | None:
    """None for an adapter that stands alone."""
    if run := run_of_model(origin):
        return run
    if not (origin / "adapter_config.json").is_file():
        raise RefusedError(f"{origin} holds no run and no adapter. Name the folder that a run's --out made.")
    if settings.checkpoint is not None:
        raise RefusedError(f"{origin} is an adapter, and only a run has checkpoints. Leave out --checkpoint.")
    return None
