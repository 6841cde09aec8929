"""The types of settings that can be written in several ways: as a flag's word, in YAML or in Python."""

import glob
import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _absolute_if_local(name: object) -> object:
    if not isinstance(name, str | os.PathLike):
        return name
    path = _absolute(Path(name))
    return str(path) if name and path.exists() else os.fspath(name)


def _absolute_source(name: object) -> object:
    name = _absolute_if_local(name)
    if not isinstance(name, str) or not glob.has_magic(name) or Path(name).exists():
        return name
    pattern = str(Path(glob.escape(str(Path.cwd())), Path(name).expanduser()))
    return pattern if any(glob.iglob(pattern, recursive=True)) else name  # noqa: PTH207 (it is absolute)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def plain_if_single(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def column_pairs(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [[word.strip() for word in pair.split("=", 1)] for pair in value.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise ValueError("expected each role once, as in prompt=question,completion=answer")
    return dict(pairs)


def comma_separated(value: object) -> object:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return [value] if isinstance(value, int | float) else value


def _device_list(value: object) -> object:
    indices = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    if isinstance(indices, list | tuple) and not 0 < len({str(index).strip() for index in indices}) == len(indices):
        raise ValueError("expected each device once, as in 2,3")
    return indices


# Paths are kept absolute, so that a run's config.yaml repeats the run from any folder.
AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
ModelName = Annotated[str, BeforeValidator(_absolute_if_local), Field(min_length=1)]
Sources = Annotated[
    list[Annotated[str, Field(min_length=1), BeforeValidator(_absolute_source)]],
    Field(min_length=1),
    BeforeValidator(as_list),
    PlainSerializer(plain_if_single),
]
Weights = Annotated[list[Annotated[float, Field(gt=0, le=1000)]], BeforeValidator(comma_separated)]
Columns = Annotated[dict[str, str] | None, BeforeValidator(column_pairs)]
DeviceIndices = Annotated[list[Annotated[int, Field(ge=0)]] | None, BeforeValidator(_device_list)]
