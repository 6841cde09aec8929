"""Data sets on the Hugging Face hub, by name."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError, first_line
from tunefork._data.readers.files import is_named_like_a_file

_NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w-]*)/\w[\w.-]*)(?:(?::(?P<subset>[^:/]+))?:(?P<split>[^:/]+))?")
_ROWS_PER_BATCH = 32


def is_hub_name(name: str) -> bool:
    """False for what is more likely a mistyped path."""
    match = _NAME.fullmatch(name)
    if not match or is_named_like_a_file(Path(match["repository"])):
        return False
    return bool(match["split"]) or not Path(match["owner"]).is_dir()


def load_from_hub(name: str) -> Any:
    """A `datasets.Dataset`, which is mapped from that library's cache on disk."""
    match = _NAME.fullmatch(name)
    assert match, "is_hub_name() comes first"
    absent = f"Cannot read {name}: no such file or folder."
    try:
        import datasets
    except ImportError:
        raise RefusedError(f"{absent} If it is a data set on the hub: pip install 'tunefork[hub-data]'") from None
    try:
        return datasets.load_dataset(match["repository"], match["subset"], split=match["split"] or "train")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise RefusedError(
            f"{absent} Nor does it load from the hub, as owner/name[:subset][:split]: {first_line(error)}"
        ) from None


def rows_of(dataset: Any) -> Iterable[dict[str, Any]]:
    """Images stay the bytes or paths that are stored: the library's decoding would not name a broken one's record."""
    shown = getattr(dataset, "format", {})  # A streamed data set has none.
    # The user's own transform takes decoded images.
    if "Image(" not in repr(dataset.features) or shown.get("type") == "custom":
        return dataset
    if shown and not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    return (row for batch in dataset.with_format("arrow").iter(_ROWS_PER_BATCH) for row in batch.to_pylist())
