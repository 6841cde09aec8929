"""Data that is given in Python as records, and not by name."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from tunefork._data.sources import spill
from tunefork._data.token_cache import kept_under
from tunefork._errors import RefusedError


def source_names(setting: str, data: Any) -> Any:
    """`data` with a file in place of each collection of records. The settings check whatever else it holds."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        return [_name(setting, source) for source in data]
    return _name(setting, data)


def _name(setting: str, source: Any) -> Any:
    if isinstance(source, Mapping):
        raise RefusedError(
            f"`{setting}` takes a list of dicts or a datasets.Dataset, and was given a mapping. "
            f'Of a DatasetDict, give one split, as in {setting}=splits["train"].'
        )
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        return source
    return kept_under("records", partial(spill, source))
