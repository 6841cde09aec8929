"""Python's objects as settings, which other ranks and a resumed run can use: each becomes a name."""

import os
from functools import partial
from typing import Any

from tunefork._commands.common.lora_configs import settings_of
from tunefork._config.functions import forget_functions_in_files, name_functions
from tunefork._config.settings import FUNCTION_SETTINGS, SOURCE_SETTINGS
from tunefork._core.errors import RefusedError
from tunefork._data.in_memory import source_names


def by_name(given: dict[str, Any], trains: bool = False) -> dict[str, Any]:
    forget_functions_in_files()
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
            # Only a command that trains takes the dropout, and a keyword goes before it.
            settings |= {
                name: value for name, value in found.items() if name != "lora_dropout" or (trains and name not in given)
            }
    return settings


def _is_object(value: object) -> bool:
    return not isinstance(value, str | os.PathLike | None)
