"""Which files a name stands for, and which reader takes each."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from tunefork._core.errors import RefusedError
from tunefork._data.readers.columnar import read_columnar
from tunefork._data.readers.headers import looks_like_table, names_columns
from tunefork._data.readers.json_files import read_json
from tunefork._data.readers.streams import Row, is_gzip, read_lines, read_pieces, read_whole_text
from tunefork._data.readers.tables import read_table
from tunefork._data.readers.workbooks import sheet_lines
from tunefork._data.schema.reading import Reading

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".csv": "CSV",
    **dict.fromkeys((".tsv", ".tab"), "TSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
    **dict.fromkeys((".txt", ".md"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm"), "workbook"),
}
_UNREAD_SUFFIXES = (".xls", ".ods", ".yaml", ".yml", ".xml", ".pdf", ".docx", ".zip", ".tar", ".zst", ".xz")
# What stands beside the data in a download, or in a folder that `datasets` saved.
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)\.(md|txt)|(state|dataset_(infos?|dict))\.json|cache-[0-9a-f]{16}\w*\.arrow", re.IGNORECASE
)
# Beside other data these may hold more of it, or be what that was exported from.
_MAY_HOLD_DATA = (".xlsx", ".xlsm", ".xls", ".ods", ".zst", ".xz", ".bz2")
_HELD_OUT_WORD = re.compile(r"(tests?|testing|val|valid|validation|eval|evaluation|dev|(hold|held)out)(set|data)?")
_FILLERS = ("of", "data", "set", "split", "part", "shard")
_TRAINING_WORD = re.compile(r"(train|training)(set|data)?")

_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LINES_JUDGED, _CHARACTERS_JUDGED = 30, 10_000

FORMATS = "JSON, JSON Lines, CSV, TSV, XLSX, Parquet, Arrow or plain text"
TABLES = ("CSV", "TSV", "workbook")


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if is_gzip(path) else path).suffix.lower()


def is_named_like_a_file(path: Path) -> bool:
    return is_gzip(path) or suffix_of(path) in (*_FORMAT_OF_SUFFIX, *_UNREAD_SUFFIXES)


def is_named_as_text(path: Path) -> bool:
    return _FORMAT_OF_SUFFIX.get(suffix_of(path)) == "text"


def format_of(path: Path, reading: Reading) -> str:
    if suffix_of(path) in _UNREAD_SUFFIXES:
        raise RefusedError(f"Cannot read {path}: {suffix_of(path)} files are not read. Save the data as {FORMATS}.")
    if not is_named_as_text(path):
        return _FORMAT_OF_SUFFIX.get(suffix_of(path), "JSON")
    if suffix_of(path) == ".txt" and (kind := _records_in_text(path, reading)):
        return kind
    # A document has no columns to ask for.
    return "TSV" if set(reading.asked) - {"text"} else "text"


def _records_in_text(path: Path, reading: Reading) -> str | None:
    """Spreadsheets save tables as .txt, and editors add that ending to anything."""
    start = islice(read_pieces(path, reading.encoding), _LINES_JUDGED)
    lines = [line[:_CHARACTERS_JUDGED] for line in start if line.strip()]
    is_document = reading.text_columns == {"text": "text"}
    if not lines:
        return None
    is_prose = not lines[0].rstrip().endswith(tuple("{}[],")) and len(lines[0]) < _CHARACTERS_JUDGED
    if _OPENS_JSON.match("".join(lines)) and not is_prose and not (is_document and '"text"' not in "".join(lines)):
        return "JSON"
    if is_document:
        return "TSV" if names_columns(lines[0]) else None
    return "TSV" if looks_like_table(lines) else None


def read_rows(path: Path, kind: str, reading: Reading, warn: Callable[[str], None]) -> Iterator[Row]:
    if kind in TABLES:
        lines = sheet_lines(path, reading, warn) if kind == "workbook" else read_lines(path, reading.encoding)
        return read_table(path, lines, kind, reading.asked, warn, reading.texts)
    if kind in ("Parquet", "Arrow"):
        return read_columnar(path, kind, reading.verbatim)
    return (read_whole_text if kind == "text" else read_json)(path, reading.encoding)


def find_files(name: str) -> tuple[list[Path], list[Path]]:
    """The data files in a folder or glob, in order, and all else that is there."""
    if Path(name, "dataset_dict.json").is_file():
        raise RefusedError(f"{name} holds several splits of a data set. Name one, as in {Path(name, 'train')}.")
    matches = [name] if Path(name).is_dir() else glob.glob(name, recursive=True)  # noqa: PTH207
    data: list[Path] = []
    others: list[Path] = []
    for path in sorted({path for match in matches for path in _entries(Path(match), frozenset())}):
        is_data = suffix_of(path) in _FORMAT_OF_SUFFIX and not _ABOUT_THE_DATA.fullmatch(path.name)
        (data if is_data and path.is_file() and not path.name.startswith((".", "~$")) else others).append(path)
    # Beside other data, a workbook is most likely what that was exported from.
    workbooks = [path for path in data if _FORMAT_OF_SUFFIX[suffix_of(path)] == "workbook"]
    if len(workbooks) < len(data):
        return [path for path in data if path not in workbooks], sorted(others + workbooks)
    return data, others


def unread_data(data: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    """The other files that may hold records, and of which no data file is a copy by its name."""

    def stem(path: Path) -> Path:
        return path.with_name(path.name.partition(".")[0])

    copied = set(map(stem, data))
    found = (path for path in others if path.suffix.lower() in _MAY_HOLD_DATA and not path.name.startswith((".", "~$")))
    return [path for path in found if stem(path) not in copied]


def held_out_names(paths: Sequence[Path]) -> dict[Path, str]:
    """The files that are named as held-out data, each with its path from the folder that they all share."""
    root = os.path.commonpath([path.absolute().parent for path in paths])
    short = {path: path.absolute().relative_to(root) for path in paths}
    names = {tuple(_words(part)) for name in short.values() for part in name.parts}
    return {path: name.as_posix() for path, name in short.items() if _is_held_out(name, names)}


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"(\.[a-z]+)?(\.gz)?$", "", name, flags=re.IGNORECASE)).lower()
    return [
        word for word in re.findall(r"[a-z]+", re.sub(r"(hold|held)[ _-]out", r"\1out", spaced)) if word not in _FILLERS
    ]


def _is_held_out(path: Path, others: Collection[tuple[str, ...]]) -> bool:
    """`others` are the words of every name in the folder."""
    has_training = any(_TRAINING_WORD.fullmatch(word) for words in others for word in words)

    def splits(name: str) -> list[bool]:
        """For each word that names a split, whether that is held out."""
        words, found = _words(name), []
        for index, word in enumerate(words):
            rest = (*words[:index], *words[index + 1 :])
            # Without a counterpart, the word may be part of a topic, as in blood_test_results or unit_tests.
            is_clear = has_training or not rest or rest in others or (word == words[-1] and word != "tests")
            if _TRAINING_WORD.fullmatch(word) or (_HELD_OUT_WORD.fullmatch(word) and is_clear):
                found.append(not _TRAINING_WORD.fullmatch(word))
        return found

    # A folder such as train_test_split holds both. In a file's name, as in dev_tools_train, the last word counts.
    return any(set(splits(name)) == {True} for name in path.parent.parts) or splits(path.name)[-1:] == [True]


def _entries(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    """A hidden folder stands for itself, and so does a link to a folder above."""
    if not path.is_dir() or (above and path.name.startswith(".")) or path.resolve() in above:
        yield path
        return
    inside = above | {path.resolve()}
    for entry in path.iterdir():
        yield from _entries(entry, inside)
