"""Data sets of the `datasets` library: those on the hub, and those that are given in Python."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError, first_line
from tunefork._data.readers.columnar import plain_rows
from tunefork._data.readers.files import is_named_like_a_file
from tunefork._data.schema.reading import Names

_SLICE = r"\[[^\[\]]*\]"
_NAME = re.compile(
    r"(?P<repository>(?P<owner>\w[\w-]*)/\w[\w.-]*)"
    rf"(?:(?::(?P<subset>[^:/\[]+))?:(?P<split>(?:[^:/\[]|{_SLICE})+)|(?P<slice>{_SLICE}))?"
)
_BY_POSITION = re.compile(r"[\w.]+\[[\d_]*:[\d_]+\]")
_ROWS_PER_BATCH = 32
_MORE_THAN_ANY_SPLIT = 1 << 62

Rows = Iterator[dict[str, Any]]


def is_hub_name(name: str) -> bool:
    """False for what is more likely a mistyped path."""
    match = _NAME.fullmatch(name)
    if not match or is_named_like_a_file(Path(match["repository"])):
        return False
    return bool(match["split"]) or not Path(match["owner"]).is_dir()


class HubSplit:
    """A split is downloaded into the library's cache. A slice is streamed, and only as far as its end."""

    def __init__(self, name: str) -> None:
        match = _NAME.fullmatch(name)
        assert match, "is_hub_name() comes first"
        self._name, self._repository, self._subset = name, match["repository"], match["subset"]
        split = match["split"] or f"train{match['slice'] or ''}"
        with self._loading() as datasets:
            self._slices = self._streamed(datasets, split) if "[" in split else []
            self.dataset = None if self._slices else datasets.load_dataset(self._repository, self._subset, split=split)

    def rows(self, verbatim: Names) -> Rows:
        if self.dataset is not None:
            yield from rows_of(self.dataset, verbatim)
        with self._loading():
            for stream, start, stop in self._slices:
                yield from islice(rows_of(stream, verbatim), start, stop)

    def _streamed(self, datasets: Any, split: str) -> list[tuple[Any, int, int]]:
        """Empty where a slice depends on the split's size and the hub does not state that."""
        slices = []
        for part in map(str.strip, split.split("+")):
            name = part.partition("[")[0]
            stream = datasets.load_dataset(self._repository, self._subset, split=name, streaming=True)
            size = getattr((stream.info.splits or {}).get(name), "num_examples", None)
            if _BY_POSITION.fullmatch(part):
                size = _MORE_THAN_ANY_SPLIT
            if not size:
                return []
            (span,) = datasets.ReadInstruction.from_spec(part).to_absolute({name: size})
            slices.append((stream, span.from_, span.to))
        return slices

    @contextmanager
    def _loading(self) -> Iterator[Any]:
        absent = f"Cannot read {self._name}: no such file or folder."
        try:
            import datasets
        except ImportError:
            raise RefusedError(f"{absent} If it is a data set on the hub: pip install 'tunefork[hub-data]'") from None
        import httpx2

        try:
            yield datasets
        except (OSError, ValueError, RuntimeError, httpx2.HTTPError, datasets.exceptions.DatasetsError) as error:
            raise RefusedError(
                f"{absent} Nor does it load from the hub, as owner/name[:subset][:split]: {first_line(error)}"
            ) from None


def rows_of(dataset: Any, verbatim: Names) -> Rows:
    return plain_rows(_stored_rows(dataset), dataset.features.to_dict() if dataset.features else {}, verbatim)


def _stored_rows(dataset: Any) -> Iterable[dict[str, Any]]:
    """Images stay the bytes or paths that are stored: the library's decoding would not name a broken one's record."""
    shown = getattr(dataset, "format", {})  # A streamed data set has none.
    # The user's own transform takes decoded images.
    if "Image(" not in repr(dataset.features) or shown.get("type") == "custom":
        return dataset
    if shown and not shown["output_all_columns"]:
        dataset = dataset.select_columns(shown["columns"])
    return (row for batch in dataset.with_format("arrow").iter(_ROWS_PER_BATCH) for row in batch.to_pylist())
