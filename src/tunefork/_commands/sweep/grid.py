"""From a grid to the settings of its points."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from tunefork._config import LaunchSettings, TrainSettings, flag
from tunefork._config.reading import refuse_unknown
from tunefork._core.errors import RefusedError

Grid = Mapping[str, Iterable[Any]] | Sequence[str] | str

_MOST_POINTS = 256
_LONGEST_VALUE = 40
# Scores on different held-out records could not be compared.
_FIXED = {"out", "overwrite", "dry_run", "memory", "eval_data", "eval_share", "eval_metric", "device"}
_FIXED |= LaunchSettings.model_fields.keys()


def read_grid(grid: Grid, kind: type[TrainSettings]) -> dict[str, list[Any]]:
    """A mapping, or words such as lr=1e-4,3e-4."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(grid, Mapping):
        pairs = grid.items()
    else:
        pairs = (word.partition("=")[::2] for word in (grid.split() if isinstance(grid, str) else grid))
    axes: dict[str, list[Any]] = {}
    for key, given in pairs:
        name = key.strip().lstrip("-").replace("-", "_")
        refuse_unknown(kind.model_fields, {name: given}, " in --grid")
        if isinstance(given, str):
            given = [value.strip() for value in given.split(",") if value.strip()]
        values = list(given) if isinstance(given, Iterable) else [given]
        if name in _FIXED:
            raise RefusedError(f"{flag(name)} must be the same for every point. Give it outside --grid.")
        if name in axes or not values:
            raise RefusedError(f"--grid must give {name} once, with its values, as in lr=1e-4,3e-4.")
        axes[name] = values
    if not axes or math.prod(map(len, axes.values())) > _MOST_POINTS:
        raise RefusedError(f"--grid takes 1 to {_MOST_POINTS} points, as in --grid lr=1e-4,3e-4 rank=8,16.")
    return axes


def points_of(axes: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def folder_name(values: Mapping[str, Any]) -> str:
    """From checked values, so that 1e-4 and 0.0001 are one point."""
    spelled = {name: re.sub(r"[^\w.+-]+", "-", str(value)).strip("-") for name, value in values.items()}
    return "_".join(f"{name}-{text[-_LONGEST_VALUE:]}" for name, text in spelled.items())
