"""What run.json says of a run, and whether a resumed run is still the same one."""

import hashlib
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tunefork._commands.common.hardware import Choices, Hardware
from tunefork._commands.common.inputs import Inputs
from tunefork._config import AdapterSettings, ModelSettings, TrainSettings, flag
from tunefork._config.settings import LearningSettings
from tunefork._core.choices import Choice
from tunefork._core.errors import RefusedError
from tunefork._core.files import file_digest
from tunefork._core.terminal import warn
from tunefork._data import Dataset
from tunefork._distributed.ranks import Ranks
from tunefork._generation.settings import RolloutSettings
from tunefork._models.source import ModelSource, defining_files
from tunefork._runs.folder import run_of_model
from tunefork._training.checkpoints import Checkpoint

Info = dict[str, Any]

_LIBRARIES = ("tunefork", "torch", "transformers", "peft", "tokenizers")
_THE_SAME_ON_ALL_RANKS = (
    *LearningSettings.model_fields,
    *AdapterSettings.model_fields,
    "kernels",
    *("micro_tokens", "recompute", "plain", "parallel", "shard_size", "reduce_precision", "eval_every", "save_every"),
    *("patience", "eval_max_new_tokens"),
)
_PLACES = {"reward", "teacher", "sampler_folder"}
_COARSEST_LAST = ("fp32", "fp16", "bf16")


def describe_inputs(method: str, settings: TrainSettings, inputs: Inputs) -> Info:
    info: Info = {
        "method": method,
        "model": _describe_model(inputs.source) | ({"commit": inputs.source.commit} if inputs.source.commit else {}),
        "data": _describe_data(inputs.dataset),
        "eval_data": None if inputs.eval_dataset is None else _describe_data(inputs.eval_dataset),
        "unused_columns": inputs.unused_columns,
    }
    if isinstance(settings, RolloutSettings):
        fingerprints = {name: model_fingerprint(source) for name, source in inputs.reward_models.items()}
        info["reward"] = {"names": settings.reward, "fingerprints": fingerprints}
    if inputs.teacher:
        info["teacher"] = _describe_model(inputs.teacher)
    return info | ({"tools": inputs.toolbox.schemas} if inputs.toolbox else {})


def describe_hardware(hardware: Hardware, settings: TrainSettings) -> Info:
    device = hardware.device
    return {
        "device": {"type": device.type, "vendor": device.vendor, "name": device.name, "count": hardware.ranks.size},
        "layout": {name: getattr(settings, name) for name in ("parallel", "shard_size", "offload", "plain")},
        "precision": hardware.precision.name,
        "versions": {"python": platform.python_version(), **{library: version(library) for library in _LIBRARIES}},
    }


def describe_choices(choices: Choices) -> Info:
    return {name: {"value": _as_json(choice.value), "reason": choice.reason} for name, choice in choices.items()}


def refuse_changed_inputs(earlier: Info, now: Info, settings: TrainSettings) -> None:
    if earlier.get("tools") != now.get("tools"):
        raise RefusedError(
            "The names, arguments or docstrings of --tools are not those that this run began with, and they are part "
            "of each prompt. Put them back, or start a new run."
        )
    read = "as tokenised and with any images,"
    parts = {
        "data": f"The data in {', '.join(settings.data)}, {read}",
        "eval_data": f"The held-out data in {', '.join(settings.eval_data or settings.data)}, {read}",
        "model": f"The base model {settings.model}",
    }
    if "teacher" in now:
        parts["teacher"] = "The teacher"
    for key, what in parts.items():
        if (earlier[key] or {}).get("fingerprint") != (now[key] or {}).get("fingerprint"):
            raise RefusedError(f"{what} is not what this run began with. Put the original back, or start a new run.")


def refuse_changed_reward_models(earlier: Info, now: Info) -> None:
    for name, fingerprint in earlier.get("reward", {}).get("fingerprints", {}).items():
        if fingerprint not in now["reward"]["fingerprints"].values():
            raise RefusedError(
                f"The reward model {name} is not the one that this run has used. "
                "Put the original back, or give --reward again to go on with the new one."
            )


def recorded_budget(earlier: Info, now: Info, checkpoint: Checkpoint | None, settings: TrainSettings) -> Choices:
    """Free memory varies, and another cut of the steps would round differently from the unbroken run."""
    if not _is_same_hardware(earlier, now):
        return {}
    at_start = {name: earlier["choices"][name]["value"] for name in ("micro_tokens", "recompute")}
    budget = checkpoint.state["budget"] if checkpoint else at_start
    unset = [name for name in budget if getattr(settings, name) is None]
    return {name: Choice(budget[name], "as before the run was resumed") for name in unset}


def recorded_kernels(earlier: Info, now: Info) -> dict[str, str] | None:
    """By operator, the kernel that the run has used; None on other hardware, where they are chosen anew."""
    if not _is_same_hardware(earlier, now):
        return None
    choices = earlier["choices"].items()
    return {name.removesuffix("_kernel"): choice["value"] for name, choice in choices if name.endswith("_kernel")}


def recorded_join(earlier: Info, now: Info) -> bool | None:
    return earlier["choices"].get("joined_weights", {}).get("value") if _is_same_hardware(earlier, now) else None


def _is_same_hardware(earlier: Info, now: Info) -> bool:
    before = earlier["device"], earlier["layout"], earlier["choices"]["precision"]["value"]
    return before == (now["device"], now["layout"], now["precision"])


def refuse_unlike_ranks(settings: TrainSettings, inputs: Inputs, ranks: Ranks) -> None:
    """Each host reads its own flags and files, and a difference would repeat or lose records without a sign."""
    of_the_method = type(settings).model_fields.keys() - TrainSettings.model_fields.keys() - _PLACES
    own = {flag(name): getattr(settings, name) for name in (*_THE_SAME_ON_ALL_RANKS, *sorted(of_the_method))}
    # A function's file may be elsewhere on another host.
    own = {name: value.rpartition(".py:")[2] if isinstance(value, str) else value for name, value in own.items()}
    own["the data"] = inputs.dataset.fingerprint
    own["the held-out data"] = inputs.eval_dataset and inputs.eval_dataset.fingerprint
    first, *others = ranks.all_gather_object(own)
    for rank, other in enumerate(others, 1):
        if unlike := [name for name in first if other[name] != first[name]]:
            raise RefusedError(
                f"Rank {rank} differs from rank 0 in {unlike[0]}. Give each host the same command and files."
            )


def describe_resumed(earlier: Info, now: Info, step: int) -> Info:
    """The run's figures are those of its latest stretch, but its precision is the coarsest that it has had."""
    kept = ["device", "layout", "precision", "versions", "choices", "reward"]
    stretch = {"until_step": step, **{key: earlier[key] for key in kept if key in earlier}}
    return {
        **now,
        "precision": max(earlier["precision"], now["precision"], key=_COARSEST_LAST.index),
        "earlier_stretches": [*earlier.get("earlier_stretches", []), stretch],
    }


def model_fingerprint(source: ModelSource) -> str:
    return _describe_model(source)["fingerprint"]


def has_other_base(info: Info, source: ModelSource) -> bool:
    """Whether the whole weights under a run's adapter are no longer those that it was trained on."""
    return bool(source.adapter) and _describe_model(source)["base_fingerprint"] != info["model"]["base_fingerprint"]


def check_moved_base(settings: ModelSettings, source: ModelSource) -> None:
    """A base that is not where the run's adapter says may be another model."""
    run = run_of_model(Path(settings.model))
    has_moved = source.adapter and source.base != source.adapter_config.get("base_model_name_or_path")
    if run and has_moved and has_other_base(run.info, source):
        problem = f"{source.base} is not the base model that {settings.model} was trained on."
        if not settings.base:
            raise RefusedError(f"{problem} Say where that is with --base.")
        warn(problem)


def _describe_model(source: ModelSource) -> dict[str, str]:
    digests = {path: file_digest(path) for path in defining_files(source)}
    of_base = [digest for path, digest in digests.items() if not path.name.startswith("adapter_")]
    return {
        name: hashlib.sha256("".join(parts).encode()).hexdigest()
        for name, parts in (("fingerprint", list(digests.values())), ("base_fingerprint", of_base))
    }


def _describe_data(dataset: Dataset) -> Mapping[str, Any]:
    described = {"fingerprint": dataset.fingerprint, **asdict(dataset.counts)}
    if len(dataset.parts) == 1:
        return described
    sources = [{"name": part.name, "weight": part.weight, **asdict(part.counts)} for part in dataset.parts]
    return {**described, "sources": sources}


def _as_json(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else str(value)
