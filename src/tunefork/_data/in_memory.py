"""Data that is given in Python as records, and not by name."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import date, time
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from tunefork._config.types import Columns
from tunefork._core.errors import RefusedError, first_line
from tunefork._core.files import make_private, partial_beside, publish
from tunefork._data.cache import kept_under
from tunefork._data.hub import rows_of
from tunefork._data.images.decoding import as_png
from tunefork._data.problems import BadRecordError, kind_of
from tunefork._data.readers.columnar import features_in, plain_rows, without_padding
from tunefork._data.schema.columns import IMAGE_NAMES, image_number, listed, plain_name
from tunefork._data.schema.images import IMAGE_PARTS, WRITTEN_SUFFIX, is_pillow_image
from tunefork._data.schema.reading import Names, Reading

RECORDS_FILE = "records.jsonl"


def source_names(data: Any, columns: object = None) -> Any:
    """`data` with a file in place of each collection of records. The settings check whatever else it holds."""
    readings = _readings(columns)
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        return [_name(source, readings) for source in data]
    return _name(data, readings)


def _readings(columns: object) -> list[Reading]:
    try:
        read = TypeAdapter(Columns).validate_python(columns)
    except ValidationError:
        return []  # The settings say what is wrong with them.
    return list(map(Reading, read if isinstance(read, list) else [read]))


def _verbatim(readings: Sequence[Reading]) -> Names:
    return Names(frozenset(name for each in readings for name in each.verbatim.listed))


def _name(source: Any, readings: Sequence[Reading]) -> Any:
    source = _rows_of_table(source, _verbatim(readings))
    if isinstance(source, str | bytes | os.PathLike) or not isinstance(source, Iterable):
        return source
    # A write that fails starts again elsewhere, and a generator would then lack its first records.
    records = list(source) if isinstance(source, Iterator) else source
    return kept_under("records", partial(spill, records, readings=readings)) / RECORDS_FILE


def _rows_of_table(source: Any, verbatim: Names) -> Any:
    """A table of pandas, Arrow or Polars would iterate over its columns."""
    if hasattr(source, "to_pylist"):
        return list(plain_rows(source.to_pylist(), features_in(getattr(source, "schema", None)), verbatim))
    if hasattr(source, "to_dicts"):
        return [without_padding(row) for row in source.to_dicts()]
    if not hasattr(source, "itertuples"):
        return source
    if not source.columns.is_unique:
        raise RefusedError("The data frame has two columns of one name. Keep one.")
    return [
        without_padding(_with_lists(row))
        for row in source.astype(object).where(source.notna(), None).to_dict("records")
    ]


def _with_lists(value: Any) -> Any:
    """A frame that came from Arrow or Parquet holds its lists as arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, list) else value


def spill(records: Iterable[Mapping[str, Any]], folder: Path, readings: Sequence[Reading] = ()) -> Path:
    """Writes a list of dicts or a `datasets.Dataset` as JSON Lines, in a new folder that its contents name."""
    if isinstance(records, Mapping):
        raise RefusedError(
            f"The data is a mapping with the keys {listed(list(map(str, records)))}. "
            "Give a list of dicts, or one split of a data set."
        )
    if hasattr(records, "features"):
        records = rows_of(records, _verbatim(readings))
    named = (each.image_column for each in readings)
    image_names = IMAGE_NAMES | {plain_name(name.rpartition(".")[2]) for name in named if name}
    digest = hashlib.sha256()
    folder.mkdir(parents=True, exist_ok=True)
    # The lock keeps another process from dropping the folder while it is written.
    lock = folder / f"{(key := uuid4().hex)}.lock"
    with ExitStack() as stack:
        stack.callback(lock.unlink, missing_ok=True)
        stack.enter_context(FileLock(lock))
        unnamed = stack.enter_context(partial_beside(folder / key))
        unnamed.mkdir()
        with (unnamed / RECORDS_FILE).open("wb") as file:
            for number, record in enumerate(records, 1):
                line = _json_line(record, number, unnamed, image_names)
                digest.update(line.replace(_in_json(unnamed), b""))
                file.write(line)
        entry = folder / digest.hexdigest()[:16]
        if any(unnamed.glob(f"*{WRITTEN_SUFFIX}")):  # The records name their images by the folder's temporary name.
            lines = (unnamed / RECORDS_FILE).read_bytes()
            (unnamed / RECORDS_FILE).write_bytes(lines.replace(_in_json(unnamed), _in_json(entry)))
        make_private(unnamed)
        if entry.is_dir():
            os.utime(entry)
        else:
            publish(unnamed, entry)
    return entry


def _in_json(path: Path) -> bytes:
    return json.dumps(str(path))[1:-1].encode()


def _json_line(record: object, number: int, folder: Path, image_names: Collection[str]) -> bytes:
    if not isinstance(record, Mapping):
        raise RefusedError(f"Record {number} of the data is {kind_of(record)}, but must be a dict.")
    try:
        return json.dumps(_with_image_files(dict(record), folder, image_names), default=_plain_value).encode() + b"\n"
    except BadRecordError as error:
        raise RefusedError(f"Record {number} of the data cannot be used: {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise RefusedError(f"Record {number} of the data cannot be held in JSON: {first_line(error)}") from None


def _with_image_files(value: Any, folder: Path, image_names: Collection[str], is_image: bool = False) -> Any:
    """Pixels and bytes are written beside the records. A relative path would otherwise be read from there too."""
    if isinstance(value, dict):
        is_image |= isinstance(kind := value.get("type"), str) and kind in IMAGE_PARTS
        return {
            key: _with_image_files(item, folder, image_names, is_image or _is_for_images(str(key), image_names))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_image_files(item, folder, image_names, is_image) for item in value]
    if is_pillow_image(value) or (is_image and isinstance(value, bytes)):
        content = value if isinstance(value, bytes) else as_png(value)
        path = folder / f"{hashlib.sha256(content).hexdigest()[:32]}{WRITTEN_SUFFIX}"
        if not path.exists():
            path.write_bytes(content)
        return str(path)
    is_file = is_image and isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113 (it takes any length)
    return str(Path(value).absolute()) if is_file or isinstance(value, os.PathLike) else value


def _is_for_images(key: str, image_names: Collection[str]) -> bool:
    return plain_name(key) in image_names or image_number(key) is not None


def _plain_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, as a data frame gives them.
        return value.tolist()
    if isinstance(value, date | time | Decimal):
        return str(value)
    raise TypeError(f"it has {kind_of(value)}. Turn that into text, or remove its column.")
