"""One source's examples as flat arrays on disk, written as they come and read by memory map."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunefork._data.account import Account
from tunefork._sequences import Example, TokenSequence

_NO_LABEL = -1
# Whatever is summed over a data set has a column here, so that a start needs no loop over the records.
_EXAMPLE = np.dtype(
    [
        *[(name, "<i8") for name in ("row", "first_sequence")],
        *[(name, "<i4") for name in ("sequences", "tokens", "trained_tokens", "longest", "is_cut")],
        *[(name, "<u8") for name in ("digest", "prompt_digest")],
    ]
)
_SEQUENCE = np.dtype([("start", "<i8"), ("length", "<i4"), ("label", "i1")])
_ARRAYS: dict[str, np.dtype[Any]] = {
    "ids": np.dtype("<i4"),
    "trained": np.dtype("?"),
    "sequences": _SEQUENCE,
    "examples": _EXAMPLE,
}
_ACCOUNT, _SKIPPED, _CHECKSUMS = "account.json", "skipped.txt", "checksums.json"
_FILES = (*_ARRAYS, _SKIPPED, _ACCOUNT)


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokens = self._sequences = 0
        self.highest_id = 0
        for name in _FILES:
            (folder / name).touch()

    def add(self, examples: Sequence[tuple[Example, bool]]) -> None:
        """Append examples, each with whether its record was cut."""
        if not examples:
            return
        example_rows, sequence_rows = [], []
        for example, is_cut in examples:
            lengths = [len(sequence) for sequence in example.sequences]
            trained = sum(np.count_nonzero(sequence.trained) for sequence in example.sequences)
            sizes = len(lengths), sum(lengths), trained, max(lengths)
            example_rows.append((example.row, self._sequences, *sizes, is_cut, *_digests(example)))
            for length, label in zip(lengths, example.labels or [_NO_LABEL] * len(lengths), strict=True):
                sequence_rows.append((self._tokens, length, label))
                self._tokens += length
            self._sequences += len(lengths)
        sequences = [sequence for example, _ in examples for sequence in example.sequences]
        ids = np.concatenate([sequence.ids for sequence in sequences])
        self.highest_id = max(self.highest_id, int(ids.max()))
        columns = ids, np.concatenate([sequence.trained for sequence in sequences]), sequence_rows, example_rows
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
        self._ids, self._trained, self._sequences, self.examples = (
            _mapped(folder / name, dtype) for name, dtype in _ARRAYS.items()
        )

    def example(self, index: int, first_row: int) -> Example:
        row, first, count, *_ = self.examples[index].item()
        spans = self._sequences[first : first + count].tolist()
        # Copies, since torch cannot take over memory that is read-only.
        sequences = tuple(
            TokenSequence(self._ids[start : start + length].copy(), self._trained[start : start + length].copy())
            for start, length, _ in spans
        )
        return Example(first_row + row, sequences, tuple(bool(label) for *_, label in spans if label != _NO_LABEL))

    def first_skipped(self, count: int) -> list[str]:
        with self.skipped_list.open(encoding="utf-8") as file:
            return [line.rstrip("\n") for line in islice(file, count)]


def is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder))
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


def _digests(example: Example) -> tuple[int, int]:
    """Of all that is trained, and of the prompt of the last reply. Plain text is its own prompt."""
    parts = [repr(([len(sequence) for sequence in example.sequences], example.labels)).encode()]
    for sequence in example.sequences:
        parts += sequence.ids.astype("<i4", copy=False).tobytes(), sequence.trained.tobytes()
    prompt_length = parts[-1].rfind(b"\0") + 1
    prompt = parts[-2][: 4 * prompt_length] if prompt_length > 1 else parts[-2]
    return _digest(b"".join(parts)), _digest(prompt)


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
