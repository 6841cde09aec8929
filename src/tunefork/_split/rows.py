"""Reading records as training does, each with the row of JSON Lines that gives the same record from another folder."""

import base64
import codecs
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tunefork._core.errors import RefusedError
from tunefork._core.files import file_digest
from tunefork._data.images.decoding import ImageSource, as_png
from tunefork._data.json_values import encode
from tunefork._data.keys import Wording, wording_of
from tunefork._data.problems import BadRecordError, BadRow
from tunefork._data.schema.columns import IMAGE_NAMES, KNOWN_NAMES, image_names_in, plain_name
from tunefork._data.schema.images import WRITTEN_SUFFIX, is_pillow_image, looks_like_images, sources_in, sources_of
from tunefork._data.schema.messages import parsed_if_json
from tunefork._data.schema.nesting import Values
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import Document, Prompt, Record, sides_of
from tunefork._data.schema.texts import Texts, takes_with_roles
from tunefork._data.sources import DataSource, open_data_source
from tunefork._data.store import short_digest

_RECORDS_TRIED = 100
# Rows that differ only in one of these are the same record under two numbers.
_ROW_NUMBER = re.compile(r"_?(id|idx|index|uid|uuid|guid|row_id)|unnamed: \d+|__index_level_\d+__")
_TEXT_KEYS = ("content", "value", "text")


def fitting_reading(name: str, given: Reading) -> tuple[Reading, bool]:
    """The reading, and whether records are read as prompts. No method or model says so, so the first records do."""
    as_replies, as_prompts = (given, False), (replace(given, passes_columns_on=True), True)
    for reading, is_prompts in (as_replies, as_prompts):
        seeing = _first_records(name, with_images := replace(reading, model_takes_images=True), is_prompts)
        if any(map(images_of, seeing)):
            return with_images, is_prompts
        first = _first_records(name, reading, is_prompts)
        if first and not (is_prompts and isinstance(first[0], Document)):
            # What looks like a document or a bare prompt may have a label or a positive beside it.
            is_bare = isinstance(first[0], Document) or (isinstance(first[0], Prompt) and first[0].answer is None)
            return (_reading_for_a_head(name, given) if is_bare else None) or (reading, is_prompts)
    return _reading_for_a_head(name, given) or as_replies


def _reading_for_a_head(name: str, given: Reading) -> tuple[Reading, bool] | None:
    """As `classify`, `rerank` or `embed` reads the data: the one that can use the most of its first records."""
    roles = {plain_name(role) for role in given.text_columns}
    # Unlike `embed`, `rerank` reads a pair's score.
    kinds = sorted(takes_with_roles(roles), key=lambda takes: takes == "queries")
    readings = [replace(given, texts=takes, needs_answer=True) for takes in kinds]
    counts = [len(_first_records(name, each, as_prompts=False)) for each in readings]
    # With roles that no other method has, the refusal should be this reading's too.
    is_asked_for = roles - KNOWN_NAMES or roles >= {"text", "label"}
    return (readings[counts.index(max(counts))], False) if any(counts) or (readings and is_asked_for) else None


def _first_records(name: str, reading: Reading, as_prompts: bool) -> list[Record | Texts]:
    try:
        rows = list(islice(rows_and_records(open_data_source(name, reading), as_prompts), _RECORDS_TRIED))
    except RefusedError:
        return []  # If no reading fits, the usual one gives the refusal.
    return [record for _, record in rows if not isinstance(record, BadRow)]


def rows_and_records(source: DataSource, as_prompts: bool) -> Iterator[tuple[Values, Record | Texts | BadRow]]:
    if not source.reading.texts:
        yield from source.rows_and_records(as_prompts)
        return
    for record in source.texts():
        row = record.row if isinstance(record, Texts) else record.values
        yield row if isinstance(row, dict) else {}, record


def wording_in(record: Record | Texts) -> Wording:
    """Images count by their contents. A URL stands for its image, which is not downloaded."""
    if not isinstance(record, Texts):
        return wording_of(record, [short_digest(_digest_of(each).encode()) for each in images_of(record)])
    first, second = [record.text], [record.pair] if record.pair else []
    if record.is_query:
        return Wording(first, first, first, [*second, *record.negatives, *labels_of(record)], [])
    # Pairs with one first text stay together, since `rerank` would take that for their query.
    return Wording(first, first + second, first + second, labels_of(record), [])


def labels_of(record: Texts) -> list[str]:
    """One text, or none. The order of a record's labels means nothing."""
    if isinstance(record.label, list):
        return [", ".join(sorted(record.label))]
    return [] if record.label is None else [record.label]


def images_of(record: Record | Texts) -> tuple[ImageSource, ...]:
    return () if isinstance(record, Texts) else sources_of(getattr(sides_of(record)[0][0], "messages", ()))


def _digest_of(source: ImageSource) -> str:
    if not isinstance(source, Path):
        return source if isinstance(source, str) else hashlib.sha256(source).hexdigest()
    if not os.path.isfile(source):  # noqa: PTH113 (it takes any length)
        raise BadRecordError(f"the image {source} is no file.")
    try:
        return file_digest(source)
    except OSError as error:
        raise BadRecordError(f"the image {source} cannot be read: {error.strerror}.") from None


def moved(row: Values, record: Record | Texts, reading: Reading, out: Path) -> Values:
    """The row with its images' relative paths as they are from `out`."""
    if not (paths := {each for each in images_of(record) if isinstance(each, Path)}):
        return row
    folder = record.place.path.absolute().parent

    def changed(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: changed(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [changed(item, key) for item in value]
        if not isinstance(value, str) or key in _TEXT_KEYS:
            return value
        with suppress(BadRecordError):  # Other text need be neither JSON nor a path.
            if (inner := parsed_if_json(value, key)) is not value:
                return value if (new := changed(inner, key)) == inner else encode(new, _as_text)
            for source in sources_in(value, key):
                if not isinstance(source, Path) or (path := folder / source) not in paths:
                    continue
                if path.suffix == WRITTEN_SUFFIX:  # It was given in Python, and the cache may drop its file.
                    return path.read_bytes()
                if not source.is_absolute():
                    return Path(os.path.relpath(path.parent.resolve() / path.name, out)).as_posix()
        return value

    row = changed(row, "")
    # Only in a file named metadata does `file_name` mean an image.
    special = [name for name in row if plain_name(name) in image_names_in(record.place.path) - IMAGE_NAMES]
    return {"image": row[special[0]]} | row if special and not reading.image_column else row


def line_of(row: Mapping[str, Any], reading: Reading) -> str:
    """Under another --encoding it is ASCII, which most encodings read as UTF-8 does."""
    return encode(row, _as_text, ascii_only=codecs.lookup(reading.encoding or "utf-8").name != "utf-8")


def identity_of(row: Values, reading: Reading) -> bytes:
    """Equal for exact duplicates."""
    asked = {plain_name(name) for name in reading.asked}
    own = (name for name in row if plain_name(name) in asked or not _ROW_NUMBER.fullmatch(plain_name(name)))
    text = encode({name: row[name] for name in sorted(own)}, _as_text)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _as_text(value: object) -> str:
    """For what Arrow can hold and JSON cannot."""
    value = as_png(value) if is_pillow_image(value) else value
    if not isinstance(value, bytes):
        return str(value)
    kind = "image/*" if looks_like_images(value) else "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(value).decode()}"


def lines_in(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8", newline="\n") as file:
        yield from file
