"""The rows of Parquet and Arrow files, and of data sets that the `datasets` library holds in Arrow."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tunefork._core.errors import RefusedError, first_line
from tunefork._data.readers.streams import MAX_RECORD_CHARACTERS, Row, is_gzip, open_bytes
from tunefork._data.schema.reading import Names

_ROWS_PER_BATCH = 128
_BUFFER_BYTES = 1 << 20


def read_columnar(path: Path, kind: str, verbatim: Names) -> Iterator[Row]:
    """`kind` is Parquet or Arrow."""
    import pyarrow  # Slow to import, and most data does not need it.

    with _seekable(path) as stream:
        try:
            for batch in _parquet_batches(stream) if kind == "Parquet" else _arrow_batches(stream):
                if len(set(batch.schema.names)) < batch.num_columns:
                    raise RefusedError(f"{path} has two columns of one name. Keep one.")
                features = features_in(batch.schema)
                for start in range(0, len(batch), _ROWS_PER_BATCH):
                    rows = batch.slice(start, _ROWS_PER_BATCH)
                    _refuse_large(path, rows)
                    yield from ((0, row) for row in plain_rows(rows.to_pylist(), features, verbatim))
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise RefusedError(f"Cannot read {path} as {kind}: {first_line(error)}") from None


def features_in(schema: Any) -> dict[str, Any]:
    """The `datasets` library describes the columns in the schema of each table that it writes."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # Another program wrote the table.
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def plain_rows(
    rows: Iterable[Mapping[str, Any]], features: Mapping[str, Any], verbatim: Names
) -> Iterator[dict[str, Any]]:
    """Without Arrow's padding, and with each `ClassLabel` as its class's name and not as its number."""
    classes = {name: each for name, each in features.items() if "ClassLabel" in str(each) and name not in verbatim}
    for row in map(without_padding, rows):
        yield row | {name: _with_class_names(row[name], each) for name, each in classes.items() if name in row}


def _with_class_names(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):  # An older spelling of a list.
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if hasattr(value, "tolist"):  # A data set may be formatted as arrays.
        value = value.tolist()
    if feature.get("_type") == "ClassLabel" and type(value) is int:
        names = feature.get("names") or []
        return names[value] if 0 <= value < len(names) else None  # -1 marks a record without a label.
    inner = feature["feature"] if "_type" in feature and "feature" in feature else feature
    if isinstance(value, list):
        return [_with_class_names(item, inner) for item in value]
    if isinstance(value, dict):
        return {key: _with_class_names(item, inner.get(key)) for key, item in value.items()}
    return value


def without_padding(row: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow gives each object the keys of all the others, as nulls. Left in, they would be trained as arguments."""
    return {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with open_bytes(path) as stream:
        if not is_gzip(path):
            yield stream
            return
        with tempfile.TemporaryFile() as expanded:
            shutil.copyfileobj(stream, expanded)
            expanded.seek(0)
            yield expanded


def _parquet_batches(stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import parquet

    file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    yield from file.iter_batches(_ROWS_PER_BATCH, use_threads=False)


def _arrow_batches(stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc

    is_indexed = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_indexed:
        file = ipc.open_file(stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from ipc.open_stream(stream)


def _refuse_large(path: Path, rows: Any) -> None:
    limit = MAX_RECORD_CHARACTERS
    if rows.nbytes > limit and any(rows.slice(index, 1).nbytes > limit for index in range(len(rows))):
        raise RefusedError(f"{path} has a record larger than the limit of {limit:,} bytes. Split it.")
