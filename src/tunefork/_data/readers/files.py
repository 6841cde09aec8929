"""Which files a name stands for, and which reader takes each."""

import glob
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from tunefork._core.errors import RefusedError
from tunefork._data.readers.columnar import read_columnar
from tunefork._data.readers.json_files import read_json
from tunefork._data.readers.streams import Row, is_gzip, read_whole_text
from tunefork._data.readers.tables import read_table

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".csv": "CSV",
    **dict.fromkeys((".tsv", ".tab"), "TSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
    **dict.fromkeys((".txt", ".md"), "text"),
}
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".yaml", ".yml", ".xml", ".pdf", ".docx", ".zip", ".tar", ".zst", ".xz")
# What stands beside the data in a download, or in a folder that `datasets` saved.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)\.(md|txt)|(state|dataset_(infos?|dict))\.json|cache-[0-9a-f]{16}\w*\.arrow", re.IGNORECASE
)

FORMATS = "JSON, JSON Lines, CSV, TSV, Parquet, Arrow or plain text"


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if is_gzip(path) else path).suffix.lower()


def is_named_like_a_file(path: Path) -> bool:
    return is_gzip(path) or suffix_of(path) in (*_FORMAT_OF_SUFFIX, *_UNREAD_SUFFIXES)


def format_of(path: Path, asked: Collection[str] = ()) -> str:
    """`asked` are the columns in --columns."""
    if suffix_of(path) in _UNREAD_SUFFIXES:
        raise RefusedError(f"Cannot read {path}: {suffix_of(path)} files are not read. Save the data as {FORMATS}.")
    kind = _FORMAT_OF_SUFFIX.get(suffix_of(path), "JSON")
    # Spreadsheets save tab-separated tables as .txt, and a document has no columns to ask for.
    return "TSV" if kind == "text" and set(asked) - {"text"} else kind


def read_rows(path: Path, asked: Collection[str], warn: Callable[[str], None]) -> Iterator[Row]:
    kind = format_of(path, asked)
    if kind in ("CSV", "TSV"):
        return read_table(path, "," if kind == "CSV" else "\t", asked, warn)
    if kind in ("Parquet", "Arrow"):
        return read_columnar(path, kind)
    return read_whole_text(path) if kind == "text" else read_json(path)


def find_files(name: str) -> tuple[list[Path], list[Path]]:
    """The data files in a folder or glob, in order, and all else that is there."""
    if Path(name, "dataset_dict.json").is_file():
        raise RefusedError(f"{name} holds several splits of a data set. Name one, as in {Path(name, 'train')}.")
    matches = [name] if Path(name).is_dir() else glob.glob(name, recursive=True)  # noqa: PTH207
    data: list[Path] = []
    others: list[Path] = []
    for path in sorted({path for match in matches for path in _entries(Path(match), frozenset())}):
        is_data = suffix_of(path) in _FORMAT_OF_SUFFIX and not _ABOUT_THE_DATA.fullmatch(path.name)
        (data if is_data and path.is_file() and not path.name.startswith(".") else others).append(path)
    return data, others


def _entries(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    """A hidden folder stands for itself, and so does a link to a folder above."""
    if not path.is_dir() or (above and path.name.startswith(".")) or path.resolve() in above:
        yield path
        return
    inside = above | {path.resolve()}
    for entry in path.iterdir():
        yield from _entries(entry, inside)
