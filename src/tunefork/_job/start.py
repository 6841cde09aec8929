"""Where a run starts: anew, in a folder that the guard allows, or from its own history if its inputs are unchanged."""

import math
import platform
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from tunefork._config import AdapterSettings, TrainSettings, flag
from tunefork._config.settings import LearningSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import say
from tunefork._data import Dataset
from tunefork._distributed.ranks import Ranks
from tunefork._job.hardware import Hardware
from tunefork._job.inputs import Inputs, Kind
from tunefork._job.plan import KeptChoices
from tunefork._job.stored import Resumption
from tunefork._job.tokenised import TokenisedJob
from tunefork._runs.folder import Run, holding, holds_run, model_step, refuse_if_live, selection_metric
from tunefork._runs.outputs import OutputFolder
from tunefork._training.checkpoint_manager import Extension
from tunefork._training.checkpoints import Checkpoint, CheckpointStore


@dataclass(frozen=True)
class Start:
    """Rank 0 finds this, and sends it to the others."""

    inputs: Inputs
    # For a resumed run, what its run.json said.
    earlier: Mapping[str, Any] | None = None

    @property
    def is_new(self) -> bool:
        return self.earlier is None


def begin_anew(job: TokenisedJob[TrainSettings]) -> Start:
    inputs = job.inputs()
    choose_folder(job.settings, inputs)
    return Start(inputs)


def choose_folder(settings: TrainSettings, inputs: Inputs) -> Path:
    """Where a new run will go. Nothing is written or removed yet."""
    if settings.out is None:
        stem = re.sub(r"[^\w.]+", "-", f"{Path(settings.model).name}-{Path(settings.data[0]).stem}")
        return next(path for number in count(1) if not (path := Path("runs", f"{stem}-{number}").absolute()).exists())
    OutputFolder(settings.out, "run").refuse_unfit(inputs.paths(), settings.overwrite)
    if holds_run(settings.out):
        refuse_if_live(settings.out)
    return settings.out


def begin_again(job: TokenisedJob[TrainSettings], resumption: Resumption, locks: ExitStack) -> Start:
    assert job.settings.out is not None
    locks.enter_context(holding(job.settings.out))
    earlier, inputs = Run(job.settings.out).info, job.inputs()
    _refuse_changed_inputs(job, inputs, earlier, resumption.renewed)
    return Start(inputs, earlier)


def _refuse_changed_inputs(
    job: TokenisedJob[TrainSettings], inputs: Inputs, earlier: Mapping[str, Any], renewed: Collection[str]
) -> None:
    before, settings = Inputs.from_json(earlier["inputs"]), job.settings
    datasets = {"data": job.data, "eval_data": job.eval_data}
    retokenised = [
        name
        for name, data in datasets.items()
        if (earlier[name] or {}).get("fingerprint") != (None if data is None else data.fingerprint)
    ]
    skipped_before = sum((earlier[name] or {}).get("skipped", 0) for name in datasets)
    has_fetched_more = settings.fetch_images and sum(data.counts.skipped for data in job.datasets) < skipped_before
    for change in inputs.changed_since(before):
        is_scorer = change.setting in ("reward", "eval_metric")
        if change.kind == "code":  # A run that a user's function has stopped goes on once that is fixed.
            say(f"{change} has changed since the run began. The run goes on with the new code.")
        elif is_scorer and change.setting not in renewed:
            raise RefusedError(
                f"{change} is not the one that this run has used. "
                f"Put the original back, or give {flag(change.setting)} again to go on with the new one."
            )
        elif not (
            is_scorer
            or (change.kind == "records" and not retokenised)
            or (change.kind == "images" and has_fetched_more)
        ):
            raise RefusedError(f"{change} is not what this run began with. Put the original back, or start a new run.")
    if not retokenised:
        return
    is_held_out = retokenised == ["eval_data"]
    what = f"The {'held-out ' * is_held_out}data in {', '.join((is_held_out and settings.eval_data) or settings.data)}"
    of_the_data = Inputs([each for each in inputs.items if each.setting not in ("reward", "eval_metric", "teacher")])
    kinds: list[Kind] = ["records", "tokenizer", "template", "schemas"]
    kinds += [] if has_fetched_more else ["images"]
    if not of_the_data.are_proven_same(before, kinds):
        raise RefusedError(
            f"{what}, as tokenised and with any images, is not what this run began with. "
            "Put the original back, or start a new run."
        )
    say(
        f"{what} is unchanged, but this version of tunefork reads it differently. The run goes on with the corrected "
        "reading, so its losses before and after this step are not comparable."
    )


Info = dict[str, Any]

_LIBRARIES = ("tunefork", "torch", "transformers", "peft", "tokenizers")
_THE_SAME_ON_ALL_RANKS = (
    *LearningSettings.model_fields,
    *AdapterSettings.model_fields,
    *("kernels", "context_length"),
    *("micro_tokens", "recompute", "plain", "parallel", "shard_size", "reduce_precision", "eval_every", "save_every"),
    *("context_parallel", "expert_parallel", "patience", "eval_max_new_tokens", "tile_mlps", "offload_activations"),
)
# These name files, which may be elsewhere on another host.
_LOCATIONS = {"reward", "teacher", "sampler_folder"}
_COARSEST_LAST = ("fp32", "fp16", "bf16")
_OF_A_STRETCH = ("device", "layout", "precision", "versions", "choices", "inputs")


@dataclass(frozen=True)
class History:
    """What a run brings to its start. A new run has no checkpoint, kept choices or extension."""

    # What run.json is to say, but for the adapter and the choices.
    info: Info
    # `ModelSpec.notes`.
    adapter: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    kept: KeptChoices = field(default_factory=KeptChoices)
    extension: Extension = field(default_factory=Extension)

    @property
    def steps_done(self) -> int:
        return self.checkpoint.state["step"] if self.checkpoint else 0


def read_history(method: str, job: TokenisedJob[TrainSettings], start: Start, hardware: Hardware) -> History:
    """On rank 0, which holds the lock of a resumed run's folder."""
    info, earlier = _describe(method, job, start, hardware), start.earlier
    if not earlier:
        return History(info, {"unquantised": list(job.source.unquantised)} if job.source.unquantised else {})
    assert job.settings.out is not None
    run = Run(job.settings.out)
    store = CheckpointStore(run)
    store.reopen()
    checkpoint = store.latest()
    step = checkpoint.state["step"] if checkpoint else 0
    say(f"Going on after step {step}." if step else "The run has no whole checkpoint, so it starts again.")

    stretch = {"until_step": step, **{key: earlier[key] for key in _OF_A_STRETCH}}
    before = earlier["device"], earlier["layout"], earlier["choices"]["precision"]["value"]
    is_same_hardware = before == (info["device"], info["layout"], info["precision"])
    kept = (
        KeptChoices.of(earlier["choices"], checkpoint.state["budget"] if checkpoint else None)
        if is_same_hardware
        else KeptChoices()
    )
    info |= {
        **{key: earlier[key] for key in ("id", "split") if key in earlier},
        # A stretch is the steps between two resumes. The run's precision is the coarsest of all its stretches.
        "precision": max(earlier["precision"], info["precision"], key=_COARSEST_LAST.index),
        "earlier_stretches": [*earlier.get("earlier_stretches", []), stretch],
    }
    extension = Extension()
    if run.model_path.is_dir():  # The run had finished, and trains on.
        extension = Extension(**earlier["extension"]) if earlier.get("extension") else _extension_of(run)
        info |= {"extension": extension._asdict(), "model_step": model_step(run)}
        info |= {"update_norm": earlier["update_norm"]} if "update_norm" in earlier else {}
    return History(info, dict(earlier["adapter"]), checkpoint, kept, extension)


def _extension_of(run: Run) -> Extension:
    lines, step = run.metrics, model_step(run)
    scores = [selection_metric(line)[1] for line in lines if (line["step"], line["split"]) == (step, "eval")]
    return Extension(max(line["step"] for line in lines), next(filter(math.isfinite, scores), None))


def _describe(method: str, job: TokenisedJob[TrainSettings], start: Start, hardware: Hardware) -> Info:
    device, settings = hardware.device, job.settings
    return {
        "device": {"type": device.type, "vendor": device.vendor, "name": device.name, "count": hardware.ranks.size},
        "layout": {
            "parallel": "fsdp" if settings.uses_fsdp else "ddp",
            **{name: getattr(settings, name) for name in ("shard_size", "offload", "plain")},
            **{name: size for name in ("context_parallel", "expert_parallel") if (size := getattr(settings, name))},
        },
        "precision": hardware.precision.name,
        "versions": {"python": platform.python_version(), **_library_versions()},
        "method": method,
        "model": {"name": settings.model, "commit": job.source.commit},
        "inputs": start.inputs.to_json(),
        "prompt_format": job.prompt_format.model_dump(mode="json"),
        "data": _describe_data(job.data),
        "eval_data": None if job.eval_data is None else _describe_data(job.eval_data),
        "is_held_out": job.is_held_out,
        "unused_columns": job.unused_columns,
    }


@cache
def _library_versions() -> dict[str, str]:
    return {library: version(library) for library in _LIBRARIES}


def _describe_data(dataset: Dataset) -> Mapping[str, Any]:
    described = {"fingerprint": dataset.fingerprint, **asdict(dataset.counts)}
    if len(dataset.parts) == 1:
        return described
    sources = [{"name": part.name, "weight": part.weight, **asdict(part.counts)} for part in dataset.parts]
    return {**described, "sources": sources}


def as_json(choices: Mapping[str, Choice[Any]]) -> Info:
    def plain(value: Any) -> Any:
        return value if value is None or isinstance(value, int | float) else str(value)

    return {name: {"value": plain(choice.value), "reason": choice.reason} for name, choice in choices.items()}


def refuse_unlike_ranks(job: TokenisedJob[TrainSettings], ranks: Ranks) -> None:
    """Each host reads its own flags and files, and a difference would repeat or lose records without a sign."""
    settings = job.settings
    of_the_method = type(settings).model_fields.keys() - TrainSettings.model_fields.keys() - _LOCATIONS
    own = {flag(name): getattr(settings, name) for name in (*_THE_SAME_ON_ALL_RANKS, *sorted(of_the_method))}
    # A function's file may be elsewhere on another host.
    own = {name: value.rpartition(".py:")[2] if isinstance(value, str) else value for name, value in own.items()}
    own["--parallel"] = "fsdp" if settings.uses_fsdp else settings.parallel  # --offload implies it.
    own["the data"] = job.data.fingerprint
    own["the held-out data"] = job.eval_data and job.eval_data.fingerprint
    first, *others = ranks.all_gather_object(own)
    for rank, other in enumerate(others, 1):
        if unlike := [name for name in first if other[name] != first[name]]:
            raise RefusedError(
                f"Rank {rank} differs from rank 0 in {unlike[0]}. Give each host the same command and files."
            )
