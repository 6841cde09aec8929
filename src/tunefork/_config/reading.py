"""From flags, keywords and a YAML file to checked settings, or to a refusal that says what to change."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from pydantic import ValidationError

from tunefork._config import Settings, TrainSettings, flag
from tunefork._config.adapters import ADAPTERS
from tunefork._config.peers import answer_keyword
from tunefork._core.errors import RefusedError

S = TypeVar("S", bound=Settings)

# A stored setting would outrank, or clash with, the one that was just asked for.
_REPLACES = {"epochs": "steps", "eval_data": "eval_share", "eval_share": "eval_data"}


class ConfigFile(NamedTuple):
    path: Path
    settings: dict[str, Any]


def read_settings(
    kind: type[S], given: Mapping[str, Any], config: ConfigFile | None = None, ignored: Collection[str] = ()
) -> S:
    """The settings in `config`, overridden by those `given`. The file may also hold the `ignored`."""
    refuse_unknown(kind.model_fields, given, "")
    stored = config.settings if config else {}
    refuse_unknown([*kind.model_fields, *ignored], stored, f" in {config.path}" if config else "")
    stored = {name: value for name, value in stored.items() if name in kind.model_fields}
    for name, rival in _REPLACES.items():
        if given.get(name) is not None:
            stored.pop(rival, None)
    # A run's config.yaml has every setting, also the defaults that followed from its loss and its adapter.
    if issubclass(kind, TrainSettings) and {"schedule", "keep_last", "save_minutes", "shots"} <= stored.keys():
        for choice in ("loss", "adapter", "model"):
            if given.get(choice, stored.get(choice)) != stored.get(choice):
                defaults = kind.defaults_under(stored, choice).items()
                stored = {name: value for name, value in stored.items() if (name, value) not in defaults}
        if given.get("context_length") not in (None, stored.get("context_length")):
            stored.pop("max_length", None)  # The old context, to which longer records would still be cut.
        if (adapter := given.get("adapter")) in ADAPTERS:
            others = {name for each in ADAPTERS.values() for name in each.options} - {*ADAPTERS[adapter].options}
            stored = {name: value for name, value in stored.items() if name not in others}
    if "model" in stored and given.get("model", stored["model"]) != stored["model"]:
        # They say where the other model is.
        stored = {name: value for name, value in stored.items() if name not in ("revision", "base")}
    try:
        return kind.model_validate({**stored, **given})
    except ValidationError as error:
        raise RefusedError(" ".join(_explain(problem) for problem in error.errors())) from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.load(path.read_bytes(), _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise RefusedError(f"Cannot read the settings in {path}: {error}") from None
    if not isinstance(stored, dict):
        raise RefusedError(f"{path} must hold one `name: value` line for each setting.")
    return {_setting_name(name): value for name, value in stored.items()}


def _setting_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two like keys, reads 0100 as octal, and 1:30 as a count of seconds."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = (_setting_name if node.start_mark.column == 0 else str)(key.value), key.start_mark.line + 1
            if name in lines:
                raise yaml.YAMLError(f"{key.value!r} is given twice, on lines {lines[name]} and {line}. Keep one.")
            lines[name] = line
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        is_decimal = re.fullmatch(r"[-+]?[\d_]+", node.value)
        return int(node.value.replace("_", "")) if is_decimal else self.construct_yaml_int(node)


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def nearest_setting(word: str, known: Iterable[str], spell: Callable[[str], str] = str, in_python: bool = False) -> str:
    """A sentence on what the unknown `word` is here, if it is another trainer's or is near one of the `known`."""
    name = _setting_name(word.lstrip("-"))
    spellings = {_setting_name(each.lstrip("-")): each for each in known}
    if answer := answer_keyword(name, spellings, lambda setting: spellings.get(setting) or spell(setting), in_python):
        return answer
    nearest = get_close_matches(name, spellings, n=1, cutoff=0.75)
    return f" Did you mean {spellings[nearest[0]]}?" if nearest else ""


def refuse_unknown(known: Collection[str], values: Mapping[str, Any], where: str) -> None:
    """`where` is empty for Python's keywords."""
    for name in values:
        if name not in known:
            raise RefusedError(f"Unknown setting {name!r}{where}.{nearest_setting(name, known, in_python=not where)}")


def _explain(problem: Mapping[str, Any]) -> str:
    cause = str(problem["ctx"]["error"]) if problem["type"] == "value_error" else problem["msg"]
    if not problem["loc"]:
        return f"{cause}."
    name = flag(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{name} is required."
    return f"{name} cannot be {problem['input']!r:.80}: {cause[0].lower()}{cause[1:]}."
