"""From flags, keywords and a YAML file to checked settings, or to a refusal that says what to change."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from tunefork._config import Settings, flag
from tunefork._core.errors import RefusedError, did_you_mean

S = TypeVar("S", bound=Settings)

# A stored setting would outrank, or clash with, the one that was just asked for.
_REPLACES = {"epochs": "steps", "eval_data": "eval_share", "eval_share": "eval_data"}


def read_settings(
    kind: type[S], given: Mapping[str, Any], config: str | os.PathLike[str] | None = None, ignored: Collection[str] = ()
) -> S:
    """The settings in the YAML file `config`, overridden by those `given`. The file may also hold the `ignored`."""
    refuse_unknown(kind.model_fields, given, "")
    stored = read_yaml(Path(config)) if config else {}
    refuse_unknown([*kind.model_fields, *ignored], stored, f" in {config}")
    stored = {name: value for name, value in stored.items() if name in kind.model_fields}
    for name, rival in _REPLACES.items():
        if given.get(name) is not None:
            stored.pop(rival, None)
    try:
        return kind.model_validate({**stored, **given})
    except ValidationError as error:
        raise RefusedError(" ".join(_explain(problem) for problem in error.errors())) from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise RefusedError(f"Cannot read the settings in {path}: {error}") from None
    if not isinstance(stored, dict):
        raise RefusedError(f"{path} must hold one `name: value` line for each setting.")
    return {str(name).strip().lower().replace("-", "_"): value for name, value in stored.items()}


# What other trainers call our settings: no spelling is near enough to find these.
_NAMES_ELSEWHERE = {
    "learning_rate": "lr",
    "output_dir": "out",
    "max_steps": "steps",
    "lr_scheduler_type": "schedule",
    "gradient_checkpointing": "recompute",
    "gradient_accumulation_steps": "batch_size",
    "lora_r": "rank",
    "loss_type": "loss",
    "num_generations": "group_size",
    "num_iterations": "updates_per_rollout",
    "max_completion_length": "max_new_tokens",
    "reward_funcs": "reward",
}


def nearest_setting(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence that offers the setting most likely meant by the unknown `word`."""
    name = word.lstrip("-").replace("-", "_")
    return did_you_mean(spell(_NAMES_ELSEWHERE.get(name, name)), known)


def refuse_unknown(known: Collection[str], values: Mapping[str, Any], where: str) -> None:
    for name in values:
        if name not in known:
            raise RefusedError(f"Unknown setting {name!r}{where}.{nearest_setting(name, known)}")


def _explain(problem: Mapping[str, Any]) -> str:
    cause = str(problem["ctx"]["error"]) if problem["type"] == "value_error" else problem["msg"]
    if not problem["loc"]:
        return f"{cause}."
    name = flag(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{name} is required."
    return f"{name} cannot be {problem['input']!r:.80}: {cause[0].lower()}{cause[1:]}."
