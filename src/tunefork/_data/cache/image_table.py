"""The images of a store. A file stays where it is, and only bytes that the data itself holds are copied."""

import json
import os
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._core.sequences import Image

_MEASURES = ("bound", "width", "height", "tokens", "patches")
TABLE = np.dtype(
    [
        *[(name, "<i8") for name in ("id", "start", "length")],
        ("is_file", "?"),
        *[(name, "<i4") for name in _MEASURES],
        ("grid", "<i4", 3),
    ]
)
# The table; each image's bytes or its path; and each file that a record names, with its state.
FILES = ("images", "image_sources", "image_files.jsonl")


class ImageTableWriter:
    def __init__(self, folder: Path) -> None:
        self._table, self._sources, self._watched = (folder / name for name in FILES)
        self._rows: dict[int, int] = {}

    def watch(self, sources: Iterable[object]) -> None:
        """Call it before they are read. A missing file counts too, since its record was skipped."""
        if lines := [json.dumps([str(each), _state(each)]) + "\n" for each in sources if isinstance(each, Path)]:
            with self._watched.open("a") as file:
                file.writelines(lines)

    def numbered(self, ids: NDArray[Any], images: Mapping[int, Image]) -> NDArray[Any]:
        """The ids in 32 bits: -1 stands for the table's first image, -2 for the next."""
        own, which = np.unique(ids[ids < 0], return_inverse=True)
        ids = ids.copy()
        ids[ids < 0] = np.array([-1 - self._row_of(images[each]) for each in own.tolist()], dtype=int)[which]
        return ids

    def _row_of(self, image: Image) -> int:
        if image.id not in self._rows:
            self._rows[image.id] = len(self._rows)
            content = os.fsencode(image.source)
            place = self._sources.stat().st_size, len(content), isinstance(image.source, Path)
            row = image.id, *place, *(getattr(image, name) for name in _MEASURES), image.grid
            with self._table.open("ab") as table, self._sources.open("ab") as sources:
                table.write(np.array([row], TABLE).tobytes())
                sources.write(content)
        return self._rows[image.id]


class ImageTable:
    def __init__(self, rows: NDArray[Any], sources: Path) -> None:
        self.rows = rows
        # Open, so that it outlives its entry in the cache. Pages of a map would count as this process's memory.
        self._sources = sources.open("rb") if len(rows) else None
        if self._sources:
            weakref.finalize(self, self._sources.close)

    def __len__(self) -> int:
        return len(self.rows)

    def with_own_ids(self, numbered: NDArray[Any]) -> NDArray[Any]:
        """A copy."""
        if not len(self) or numbered.min() >= 0:
            return numbered.copy()
        return np.where(numbered < 0, self.rows["id"][np.maximum(-1 - numbered, 0)], numbered)

    def find(self, image_id: int) -> Image | None:
        ids, order = self._sorted
        at = min(int(np.searchsorted(ids, image_id)), len(ids) - 1)
        if ids[at] != image_id or not self._sources:
            return None
        _, start, length, is_file, bound, width, height, tokens, patches, grid = self.rows[order[at]].item()
        self._sources.seek(start)
        content = self._sources.read(length)
        source = Path(os.fsdecode(content)) if is_file else content
        return Image(image_id, source, bound, width, height, tokens, patches, tuple(grid.tolist()))

    @cached_property
    def _sorted(self) -> tuple[NDArray[Any], NDArray[Any]]:
        order = np.argsort(self.rows["id"])
        return self.rows["id"][order], order


def are_files_unchanged(folder: Path) -> bool:
    with (folder / FILES[2]).open() as file:
        return all(_state(Path(name)) == state for name, state in map(json.loads, file))


def _state(path: Path) -> list[int] | None:
    """A copy can keep a file's time of modification, but not that of its last change."""
    try:
        found = path.stat()
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
