"""What run.json says of a run, and whether a resumed run is still the same one."""

import hashlib
import platform
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tunefork._checkpoints import file_digest
from tunefork._choices import Choice
from tunefork._config import TrainSettings
from tunefork._data import Dataset
from tunefork._errors import RefusedError
from tunefork._jobs.inputs import Inputs
from tunefork._jobs.setup import Choices, Hardware
from tunefork._models.source import ModelSource, defining_files

Info = dict[str, Any]

_LIBRARIES = ("tunefork", "torch", "transformers", "peft", "tokenizers")
_COARSEST_LAST = ("fp32", "fp16", "bf16")


def describe_inputs(method: str, inputs: Inputs) -> Info:
    return {
        "method": method,
        "model": {"fingerprint": _fingerprint(inputs.source)},
        "data": _describe_data(inputs.dataset),
        "eval_data": None if inputs.eval_dataset is None else _describe_data(inputs.eval_dataset),
    }


def describe_hardware(hardware: Hardware) -> Info:
    device = hardware.device
    return {
        "device": {"type": device.type, "vendor": device.vendor, "name": device.name, "count": hardware.ranks.size},
        "precision": hardware.precision.name,
        "versions": {"python": platform.python_version(), **{library: version(library) for library in _LIBRARIES}},
    }


def describe_choices(choices: Choices) -> Info:
    return {name: {"value": _as_json(choice.value), "reason": choice.reason} for name, choice in choices.items()}


def refuse_changed_inputs(earlier: Info, now: Info, settings: TrainSettings) -> None:
    parts = {
        "data": f"The data in {settings.data}, as tokenised,",
        "eval_data": f"The held-out data in {settings.eval_data}, as tokenised,",
        "model": f"The base model {settings.model}",
    }
    for key, what in parts.items():
        if (earlier[key] or {}).get("fingerprint") != (now[key] or {}).get("fingerprint"):
            raise RefusedError(f"{what} is not what this run began with. Put the original back, or start a new run.")


def recorded_budget(earlier: Info, now: Info, settings: TrainSettings) -> Choices:
    """Free memory varies, and another cut of the steps would round differently from the unbroken run."""
    if (earlier["device"], earlier["choices"]["precision"]["value"]) != (now["device"], now["precision"]):
        return {}
    unset = [name for name in ("micro_tokens", "recompute") if getattr(settings, name) is None]
    return {name: Choice(earlier["choices"][name]["value"], "as before the run was resumed") for name in unset}


def describe_resumed(earlier: Info, now: Info, step: int) -> Info:
    """The run's figures are those of its latest stretch, but its precision is the coarsest that it has had."""
    stretch = {"until_step": step, **{key: earlier[key] for key in ("device", "precision", "versions", "choices")}}
    return {
        **now,
        "precision": max(earlier["precision"], now["precision"], key=_COARSEST_LAST.index),
        "earlier_stretches": [*earlier.get("earlier_stretches", []), stretch],
    }


def _fingerprint(source: ModelSource) -> str:
    return hashlib.sha256("".join(map(file_digest, defining_files(source))).encode()).hexdigest()


def _describe_data(dataset: Dataset) -> Mapping[str, Any]:
    return {"fingerprint": dataset.fingerprint, **asdict(dataset.counts)}


def _as_json(value: Any) -> Any:
    return value if value is None or isinstance(value, int | float) else str(value)
