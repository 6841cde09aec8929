"""Data that is given in Python as records, and not by name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from tunefork._data.sources import spill
from tunefork._data.token_cache import kept_under


def source_names(data: Any) -> Any:
    """`data` with a file in place of each collection of records. The settings check whatever else it holds."""
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        return [_name(source) for source in data]
    return _name(data)


def _name(source: Any) -> Any:
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        return source
    # A write that fails starts again elsewhere, and a generator would then lack its first records.
    records = list(source) if isinstance(source, Iterator) else source
    return kept_under("records", partial(spill, records))
