"""One source's examples as flat arrays on disk, written as they come and read by memory map."""

import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunefork._core.sequences import Example, Image, Question, TokenSequence
from tunefork._data.account import Account

_NO_LABEL = -1
# Digests of a record's words and images, without case and white space: of its messages before the first reply, of those
# before the last reply, and of all of it. They do not depend on the tokenizer or the method.
KEYS = np.dtype([(name, "<u8") for name in ("opening", "prompt", "whole")])
_PROMPT = np.dtype([("start", "<i8"), ("length", "<i4"), ("image_key", "<u4")])
# Whatever is summed over a data set has a column here, so that a start needs no loop over the records.
_EXAMPLE = np.dtype(
    [
        *[(name, "<i8") for name in ("row", "first_sequence", "question_start", "question_length")],
        *[(name, "<i4") for name in ("sequences", "tokens", "trained_tokens", "longest", "longest_reply")],
        *[(name, "i1") for name in ("is_cut", "has_good", "has_bad")],
        ("digest", "<u8"),
        ("keys", KEYS),
        ("prompt", _PROMPT),
        ("margin", "<f8"),
    ]
)
_SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i4"), ("label", "i1")])
_ARRAYS: dict[str, np.dtype[Any]] = {
    "ids": np.dtype("<i4"),
    "trained": np.dtype("?"),
    "sequences": _SEQUENCE,
    "examples": _EXAMPLE,
    "questions": np.dtype("u1"),  # JSON
    "prompts": np.dtype("u1"),  # UTF-8
}
_ACCOUNT, _SKIPPED, _CHECKSUMS = "account.json", "skipped.txt", "checksums.json"
# The table of images; each image's bytes or its path; and each image file that a record names, with its state.
_IMAGE_FILES = ("images", "image_sources", "image_files.jsonl")
_FILES = (*_ARRAYS, *_IMAGE_FILES, _SKIPPED, _ACCOUNT)


class Entry(NamedTuple):
    example: Example
    is_cut: bool = False
    keys: tuple[int, int, int] = (0, 0, 0)
    answer_tokens: int = 0
    """For a prompt, the length of the record's own reply."""
    prompt: tuple[str, int] = ("", 0)
    """The text and the key of the images by which near-duplicates are found. Only a record's first example has it."""


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokens = self._sequences = self._question_bytes = self._prompt_bytes = 0
        self.used_ids: set[int] = set()
        self.trained_ids: set[int] = set()
        self.images = ImageTableWriter(folder)
        for name in _FILES:
            (folder / name).touch()

    def add(self, entries: Sequence[Entry], images: Mapping[int, Image]) -> None:
        if not entries:
            return
        example_rows, sequence_rows, questions, prompts = [], [], bytearray(), bytearray()
        for example, is_cut, keys, answer_tokens, (text, image_key) in entries:
            lengths = [len(sequence) for sequence in example.sequences]
            trained = sum(np.count_nonzero(sequence.trained) for sequence in example.sequences)
            sizes = (
                len(lengths),
                sum(lengths),
                trained,
                max(lengths),
                max(answer_tokens, *map(_longest_reply, example.sequences)),
            )
            question = _json(vars(example.question)) if example.question else b""
            starts = self._sequences, self._question_bytes + len(questions)
            flags = is_cut, True in example.labels, False in example.labels
            prompt = text.encode(errors="replace")
            digests = _digest_of(example), keys, (self._prompt_bytes + len(prompts), len(prompt), image_key)
            prompts += prompt
            example_rows.append((example.row, *starts, len(question), *sizes, *flags, *digests, example.margin))
            questions += question
            for length, label in zip(lengths, example.labels or [_NO_LABEL] * len(lengths), strict=True):
                sequence_rows.append((self._tokens, length, label))
                self._tokens += length
            self._sequences += len(lengths)
        self._question_bytes += len(questions)
        self._prompt_bytes += len(prompts)
        sequences = [sequence for entry in entries for sequence in entry.example.sequences]
        ids = np.concatenate([sequence.ids for sequence in sequences])
        ids = self.images.numbered(ids, images) if images else ids
        self.used_ids.update(np.flatnonzero(np.bincount(ids[ids >= 0])).tolist())
        masks = np.concatenate([sequence.trained for sequence in sequences])
        self.trained_ids.update(np.flatnonzero(np.bincount(ids[masks])).tolist())
        columns = ids, masks, sequence_rows, example_rows, questions, prompts
        for (name, dtype), values in zip(_ARRAYS.items(), columns, strict=True):
            self._append(name, np.asarray(values, dtype).tobytes())

    def skip(self, explanation: str) -> None:
        self._append(_SKIPPED, (" ".join(explanation.splitlines()) + "\n").encode(errors="backslashreplace"))

    def finish(self, account: Account) -> None:
        # Not pydantic's own JSON, which refuses the surrogates that a file's name can hold.
        self._append(_ACCOUNT, json.dumps(account.model_dump(), default=sorted).encode())
        (self._folder / _CHECKSUMS).write_text(json.dumps(_checksums(self._folder)))

    def _append(self, name: str, content: bytes) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(content)


class Store:
    def __init__(self, folder: Path) -> None:
        self.account = Account.model_validate(json.loads((folder / _ACCOUNT).read_bytes()))
        self.skipped_list = folder / _SKIPPED
        self._ids, self._trained, self._sequences, self.examples, self._questions, self._prompts = (
            _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()
        )
        table, sources, _ = (folder / name for name in _IMAGE_FILES)
        self.images = ImageTable(_mapped(table, TABLE), sources)

    def example(self, index: int, first_row: int, source_name: str) -> Example:
        row, first, question_start, question_length, count, *_, margin = self.examples[index].item()
        spans = self._sequences[first : first + count].tolist()
        # Copies, since torch cannot take over memory that is read-only.
        sequences = tuple(
            TokenSequence(self.images.with_own_ids(self._ids[span]), self._trained[span].copy())
            for span in (slice(start, start + length) for start, length, _ in spans)
        )
        labels = tuple(bool(label) for *_, label in spans if label != _NO_LABEL)
        written = self._questions[question_start : question_start + question_length].tobytes()
        return Example(first_row + row, sequences, labels, _question(written, source_name) if written else None, margin)

    def prompts(self, indices: NDArray[np.int64]) -> Iterator[tuple[str, int]]:
        """See `Entry.prompt`."""
        texts = self._prompts.data
        for some in np.array_split(indices, len(indices) // 4096 + 1):
            for start, length, image_key in self.examples["prompt"][some].tolist():
                yield str(texts[start : start + length], "utf-8"), image_key

    def first_skipped(self, count: int) -> list[str]:
        with self.skipped_list.open(encoding="utf-8") as file:
            return [line.rstrip("\n") for line in islice(file, count)]


def is_reusable(folder: Path) -> bool:
    """Whether the store is whole, and tokenising the source again would give the same."""
    try:
        is_sound = json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder)
        is_final = is_sound and not json.loads((folder / _ACCOUNT).read_bytes())["may_differ_next_time"]
        return is_final and are_files_unchanged(folder)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    sums = dict.fromkeys(_FILES, 0)
    for name in _FILES:
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                sums[name] = zlib.crc32(block, sums[name])
    return sums


def _mapped(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    # An empty file cannot be mapped, and a plain view is quicker to slice than a memmap.
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def _json(value: object, sort_keys: bool = False) -> bytes:
    # Arrow has dates, decimals and bytes.
    return json.dumps(value, default=str, sort_keys=sort_keys).encode()


def _question(written: bytes, source_name: str) -> Question:
    fields = json.loads(written, parse_constant=str)
    return Question(**{**fields, "place": f"{source_name}, {fields['place']}"})


def _longest_reply(sequence: TokenSequence) -> int:
    """The longest run of targets that follows a prompt. Plain text, which is trained from its start, has none."""
    edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
    return int((edges[1::2] - edges[::2])[edges[::2] > 1].max(initial=0))


def _digest_of(example: Example) -> int:
    """Of all that is trained."""
    parts = [repr(([len(sequence) for sequence in example.sequences], example.labels)).encode()]
    for sequence in example.sequences:
        parts += sequence.ids.astype(f"<i{sequence.ids.itemsize}", copy=False).tobytes(), sequence.trained.tobytes()
    if question := example.question:
        parts.append(_json([question.prompt, question.answer, question.columns], sort_keys=True))
    # Only where they are set, so that other data keeps the fingerprint that stored runs have.
    parts += [_json(each, sort_keys=True) for each in (example.margin, question and question.tool_calls) if each]
    return short_digest(b"".join(parts))


def short_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


_MEASURES = ("bound", "width", "height", "tokens", "patches")
TABLE = np.dtype(
    [
        *[(name, "<i8") for name in ("id", "start", "length")],
        ("is_file", "?"),
        *[(name, "<i4") for name in _MEASURES],
        ("grid", "<i4", 3),
    ]
)


class ImageTableWriter:
    def __init__(self, folder: Path) -> None:
        self._table, self._sources, self._watched = (folder / name for name in _IMAGE_FILES)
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
    with (folder / _IMAGE_FILES[2]).open() as file:
        return all(_state(Path(name)) == state for name, state in map(json.loads, file))


def _state(path: Path) -> list[int] | None:
    """A copy can keep a file's time of modification, but not that of its last change."""
    try:
        found = path.stat()
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
