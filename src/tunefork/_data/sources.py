"""Where records come from."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunefork._data.columns import ColumnChooser
from tunefork._data.json_files import read_json_file
from tunefork._data.problems import BadRecordError, BadRow, refusing_at
from tunefork._data.records import Record, read_record
from tunefork._errors import RefusedError


@dataclass
class Source:
    name: str
    warnings: list[str] = field(default_factory=list)
    """What is there but is not read, such as the files in a folder that are not data."""

    def fingerprint(self) -> str:
        return hashlib.sha256(Path(self.name).read_bytes()).hexdigest()

    def records(self, columns: Mapping[str, str] | None = None) -> Iterator[Record | BadRow]:
        chooser = ColumnChooser(columns)
        for place, values in read_json_file(Path(self.name)):
            with refusing_at(place):
                layout = chooser.layout(tuple(values))
            try:
                yield read_record(place, values, layout)
            except BadRecordError as error:
                yield BadRow(place, str(error))


def open_source(name: str) -> Source:
    if not Path(name).is_file():
        raise RefusedError(f"Cannot read {name}: no such file.")
    return Source(name)


def spill(records: Iterable[Mapping[str, Any]], folder: Path) -> Path:
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hashlib.sha256(content).hexdigest()[:16]}.jsonl"
    path.write_bytes(content)
    return path
