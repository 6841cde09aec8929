"""Keeping tokenised sources between starts."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from tunefork._core.errors import RefusedError
from tunefork._core.files import atomic_write, cache_folder, remove, remove_partials
from tunefork._core.terminal import say, warn
from tunefork._data.cache.store import Store, is_whole

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LIMIT_VARIABLE, _USUAL_LIMIT = "TUNEFORK_CACHE_LIMIT", "20GB"
# The entries that this process has opened, which it never drops.
_in_use: set[Path] = set()


def cached_store(identity: object, fill: Callable[[Path], None]) -> Store:
    """The store for `identity`, which is JSON. Where there is none yet, `fill` writes it into an empty folder."""
    key, limit = _digest([identity, _code_version()]), _limit()
    entry = kept_under("tokens", lambda folder: _entry(folder / key, fill))
    store = Store(entry)
    _in_use.add(entry)
    _drop_least_recently_used(entry.parent, limit)
    return store


def _limit() -> int:
    given = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(given)
    except ValidationError:
        raise RefusedError(f"{_LIMIT_VARIABLE} cannot be {given!r:.60}. Give a size, such as 20GB.") from None


def _drop_least_recently_used(folder: Path, limit: int) -> None:
    """A run that has mapped an entry's files keeps their contents until it ends."""
    found = []
    for entry in folder.iterdir():
        # Another process may be dropping it.
        with suppress(OSError):
            found.append((entry.stat().st_mtime, entry, sum(file.stat().st_size for file in entry.iterdir())))
    excess = sum(size for *_, size in found) - limit
    for _, entry, size in sorted(found):
        # What a killed writer left has its entry's key too, after a dot.
        lock = folder / f"{entry.name.lstrip('.').partition('.')[0]}.lock"
        if excess > 0 and entry not in _in_use:
            with suppress(OSError), FileLock(lock, blocking=False):  # A held lock raises an OSError too.
                remove(entry)
                excess -= size
                lock.unlink()


def kept_under(name: str, write: Callable[[Path], Path]) -> Path:
    """Call `write` with this folder of the cache or, if that cannot be written, with a temporary one."""
    folder = cache_folder().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return write(folder)
    except OSError as error:
        warn(f"Cannot write to {folder} ({error.strerror}), so a temporary folder serves. Set TUNEFORK_CACHE.")
    try:
        temporary = tempfile.mkdtemp(prefix="tunefork-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return write(Path(temporary))
    except OSError as error:
        raise RefusedError(
            f"Cannot write to a temporary folder either: {error.strerror}. Set TUNEFORK_CACHE to a folder with room."
        ) from None


def tokenizer_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    marks = [tokenizer.special_tokens_map, tokenizer.all_special_ids, tokenizer.split_special_tokens]
    return _digest([type(tokenizer).__name__, rules, marks, tokenizer.chat_template])


def _entry(folder: Path, fill: Callable[[Path], None]) -> Path:
    with suppress(OSError):  # It may be new, or in a cache that is read-only.
        os.utime(folder)
    if is_whole(folder):
        return folder
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another process, which is tokenising the same data.")
        lock.acquire()
    try:
        if not is_whole(folder):
            remove_partials(folder.parent, folder.name)
            with atomic_write(folder) as partial:
                partial.mkdir()
                fill(partial)
    finally:
        lock.release()
    return folder


@cache
def _code_version() -> str:
    """Of the files themselves, since a release number would miss the edits to a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = [version(library) for library in ("tunefork", "transformers", "tokenizers", "jinja2")]
    return _digest([libraries, [file.read_text(encoding="utf-8") for file in files]])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
