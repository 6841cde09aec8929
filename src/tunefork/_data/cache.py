"""The cache of tokenised sources and of records that were given in Python. It is private and bounded."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from pydantic import ByteSize, TypeAdapter, ValidationError

from tunefork._core.errors import RefusedError
from tunefork._core.files import (
    atomic_write,
    cache_folder,
    json_digest,
    make_private,
    private_folder,
    remove,
    remove_partials,
)
from tunefork._core.terminal import say, warn
from tunefork._data.store import Store, is_reusable
from tunefork._runs.folder import Run, holds_run

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LIMIT_VARIABLE, _USUAL_LIMIT = "TUNEFORK_CACHE_LIMIT", "20GB"
# In an entry of records: the folders of the runs that read them.
_RUNS = ".runs"
_VALUE = "value.json"
# The entries that the current command has opened, which it never drops.
_in_use: set[Path] = set()


def cached_store(identity: object, fill: Callable[[Path], None]) -> Store:
    """The store for `identity`, which is JSON. Where there is none yet, `fill` writes it into an empty folder."""
    key = json_digest([identity, _code_version()])[:32]
    return Store(kept_under("tokens", lambda folder: _entry(folder / key, fill)))


def cached_value(identity: object, compute: Callable[[], object]) -> Any:
    """What `compute` gives, as JSON. One rank computes it, and the others and later runs read it."""
    key = json_digest([identity, _code_version()])[:32]

    def entry(parent: Path) -> Path:
        folder = parent / key
        if not _holds_value(folder):
            with FileLock(folder.with_suffix(".lock")):
                if not _holds_value(folder):
                    with atomic_write(folder) as new:
                        new.mkdir()
                        (new / _VALUE).write_text(json.dumps(compute()))
                        make_private(new)
        return folder

    return json.loads((kept_under("tokens", entry) / _VALUE).read_bytes())


def _holds_value(folder: Path) -> bool:
    try:
        json.loads((folder / _VALUE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def keep_for_run(source: Path, run: Path) -> None:
    """If the source is records that were given in Python, the cache keeps them while the run is unfinished."""
    if source.parent.parent == cache_folder().absolute() / "records":
        (source.parent / _RUNS).touch(mode=0o600)
        with (source.parent / _RUNS).open("a", encoding="utf-8") as file:
            print(json.dumps(str(run)), file=file)


def _limit() -> int:
    given = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(given)
    except ValidationError:
        raise RefusedError(f"{_LIMIT_VARIABLE} cannot be {given!r:.60}. Give a size, such as 20GB.") from None


def _drop_least_recently_used(limit: int) -> None:
    """A run that has mapped an entry's files keeps their contents until it ends."""
    found = []
    for entry in (each for name in ("tokens", "records") for each in (cache_folder().absolute() / name).glob("*")):
        with suppress(OSError):  # Another process may be dropping it.
            if entry.is_dir():
                found.append((entry.stat().st_mtime, entry, sum(file.stat().st_size for file in entry.iterdir())))
    excess = sum(size for *_, size in found) - limit
    for _, entry, size in sorted(found):
        # What a killed writer left has its entry's key too, after a dot.
        lock = entry.with_name(f"{entry.name.lstrip('.').partition('.')[0]}.lock")
        if excess > 0 and entry not in _in_use and not _is_needed_by_a_run(entry):
            with suppress(OSError), FileLock(lock, blocking=False):  # A held lock raises an OSError too.
                remove(entry)
                excess -= size
                lock.unlink()


def _is_needed_by_a_run(entry: Path) -> bool:
    with suppress(OSError, ValueError, RefusedError):
        runs = [Path(json.loads(line)) for line in (entry / _RUNS).read_text(encoding="utf-8").splitlines()]
        return any(holds_run(run) and Run(run).info["status"] != "finished" for run in runs)
    return False


def kept_under(name: str, write: Callable[[Path], Path]) -> Path:
    """`write` makes an entry in this folder of the cache or, if that cannot be written, in a temporary one.

    Entries hold users' records, so only their owner can read them.
    """
    folder, limit = cache_folder().absolute() / name, _limit()
    try:
        entry = write(private_folder(folder))
    except OSError as error:
        warn(f"Cannot write to {folder} ({error.strerror}), so a temporary folder serves. Set TUNEFORK_CACHE.")
    else:
        _in_use.add(entry)
        _drop_least_recently_used(limit)
        return entry
    try:
        temporary = tempfile.mkdtemp(prefix="tunefork-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        return write(Path(temporary))
    except OSError as error:
        raise RefusedError(
            f"Cannot write to a temporary folder either: {error.strerror}. Set TUNEFORK_CACHE to a folder with room."
        ) from None


def release_entries() -> None:
    """Call it when a command begins. What earlier commands of this process used may then be dropped."""
    _in_use.clear()


def tokenizer_digest(tokenizer: "PreTrainedTokenizerBase") -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs]
    marks = [tokenizer.special_tokens_map, tokenizer.all_special_ids, tokenizer.split_special_tokens]
    return json_digest([type(tokenizer).__name__, rules, marks, tokenizer.chat_template])


def _entry(folder: Path, fill: Callable[[Path], None]) -> Path:
    with suppress(OSError):  # It may be new, or in a cache that is read-only.
        os.utime(folder)
    if is_reusable(folder):
        return folder
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("Waiting for another process, which is tokenising the same data.")
        lock.acquire()
    try:
        if not is_reusable(folder):
            remove_partials(folder.parent, folder.name)
            with atomic_write(folder) as new:
                new.mkdir()
                fill(new)
                make_private(new)
    finally:
        lock.release()
    return folder


@cache
def _code_version() -> str:
    """Of the files themselves, since a release number would miss the edits to a checkout."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    libraries = [version(library) for library in ("tunefork", "transformers", "tokenizers", "jinja2")]
    return json_digest([libraries, [file.read_text(encoding="utf-8") for file in files]])
