"""Turning Python objects into plain settings, which other ranks and a resumed run can use."""

import os
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any

from tunefork._config.functions import forget_functions_in_files, name_functions
from tunefork._config.settings import FUNCTION_SETTINGS, SOURCE_SETTINGS
from tunefork._core.errors import RefusedError
from tunefork._data.cache import release_entries
from tunefork._data.in_memory import source_names


def with_objects_named(given: dict[str, Any], trains: bool = False) -> dict[str, Any]:
    """`given` with a name in place of each model, tokenizer, data set, function and `LoraConfig`."""
    forget_functions_in_files()
    release_entries()
    if hasattr(given.get("optimizer"), "param_groups"):
        raise RefusedError(
            "optimizer= takes a function, as in `lambda parameters, lr: torch.optim.SGD(parameters, lr)`."
        )
    namers: dict[str, Any] = dict.fromkeys(SOURCE_SETTINGS, partial(source_names, columns=given.get("columns")))
    namers |= dict.fromkeys(FUNCTION_SETTINGS, name_functions)
    settings = {name: namers[name](value) if name in namers else value for name, value in given.items()}
    if hasattr(settings.get("adapter"), "peft_type"):
        settings |= settings_of(settings["adapter"], settings)
    if _is_object(settings.get("tokenizer")) or _is_object(settings.get("model")):
        from tunefork._models.in_memory import model_settings, tokenizer_folder

        if _is_object(settings.get("tokenizer")):
            settings["tokenizer"] = tokenizer_folder(settings["tokenizer"])
        if _is_object(settings.get("model")):
            trusts = bool(settings.get("trust_remote_code"))
            found = model_settings(settings["model"], settings.get("tokenizer"), trusts)
            # Only training takes a peft model's dropout, and an explicit keyword overrides it.
            settings |= {
                name: value for name, value in found.items() if name != "lora_dropout" or (trains and name not in given)
            }
    return settings


def _is_object(value: object) -> bool:
    return not isinstance(value, str | os.PathLike | None)


_SAME = {"r": "rank", "lora_alpha": "alpha", "use_rslora": "rslora", "lora_dropout": "lora_dropout"}
_MAY_BE_EMPTY = ("rank_pattern", "alpha_pattern", "modules_to_save")
_SAME |= {name: name for name in _MAY_BE_EMPTY}
# These say how the adapter was loaded or stored, or repeat what the model itself shows.
_NO_PART_IN_TRAINING = {"task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"}
_NO_PART_IN_TRAINING |= {"inference_mode", "fan_in_fan_out", "runtime_config"}


def settings_of(config: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the other keywords of the call."""
    from peft import LoraConfig

    if type(config) is not LoraConfig:
        raise RefusedError(f"adapter= takes a LoraConfig or a name such as 'lora', and not a {type(config).__name__}.")
    plain, is_eva = LoraConfig(), config.init_lora_weights == "eva" and not config.use_dora
    read = {*_SAME, *_NO_PART_IN_TRAINING, "use_dora", "target_modules", "target_parameters"}
    for name in (each.name for each in fields(config) if each.name not in read):
        is_usual_eva = is_eva and name in ("init_lora_weights", "eva_config") and config.eva_config == _usual_eva()
        if getattr(config, name) != getattr(plain, name) and not is_usual_eva:
            raise RefusedError(
                f"tunefork cannot honour the LoraConfig's {name}={getattr(config, name)!r:.80}. Leave it out."
            )
    found = {ours: getattr(config, theirs) for theirs, ours in _SAME.items()}
    found = {name: value for name, value in found.items() if value not in ({}, [], None)}
    found["targets"] = _targets(config.target_modules, config.target_parameters or [])
    if twice := sorted(found.keys() & given.keys()):
        raise RefusedError(f"{twice[0]}= is given beside a LoraConfig, which has its own. Keep one.")
    # A field that the LoraConfig leaves empty must not be filled from a `config` file.
    empty = {name: None for name in _MAY_BE_EMPTY if name not in given}
    return empty | found | {"adapter": "dora" if config.use_dora else "eva" if is_eva else "lora"}


def _usual_eva() -> Any:
    from peft import EvaConfig

    return EvaConfig()


def _targets(modules: Any, parameters: list[str]) -> list[str] | None:
    if modules == "all-linear":
        return None
    if isinstance(modules, str):
        return [f"re:{modules}", *parameters]
    return [*sorted(modules or ()), *parameters] or ["peft"]
