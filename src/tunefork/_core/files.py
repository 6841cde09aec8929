"""Atomic writes, digests of files, and where the cache is."""

import ctypes
import errno
import glob
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from tunefork._core.errors import RefusedError

# As on Windows, on some network file systems, and in a folder that may be written but not listed.
_FOLDER_CANNOT_BE_FLUSHED = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.EBADF}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_MIN_BYTES_TO_CACHE_DIGEST = 2**24


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a free name beside `path`. The file or folder that the block makes there then replaces `path`, whole.

    If the block raises, `path` stays as it was. Several processes may write the same file at once.
    """
    with partial_beside(path) as partial:
        yield partial
        publish(partial, path)


@contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """A hidden, free name. Whatever has it when the block ends is removed."""
    partial = path.with_name(f".{path.name}.partial-{uuid4().hex[:8]}")
    try:
        yield partial
    finally:
        # On a failing disk this fails too, and must not hide the first error.
        with suppress(OSError):
            remove(partial)


def publish(partial: Path, path: Path) -> None:
    """The second half of `atomic_write`, for a file whose name follows from its contents."""
    flush_all(partial)
    if partial.is_dir() and path.is_dir():
        _replace_folder(partial, path)
    else:
        partial.replace(path)
    flush_to_disk(path.parent)


def _replace_folder(new: Path, path: Path) -> None:
    """No rename replaces a folder that holds files. The old one is removed only once `path` is whole again."""
    if _exchange(new, path):
        shutil.rmtree(new, ignore_errors=True)
        return
    old = path.with_name(f".{path.name}.replaced-{uuid4().hex[:8]}")
    try:
        path.rename(old)
        new.rename(path)
    finally:
        if not path.exists():
            old.rename(path)
        shutil.rmtree(old, ignore_errors=True)


def _exchange(one: Path, other: Path) -> bool:
    """In one step, on Linux and on a file system that can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0


def recover_from_kill(path: Path) -> None:
    """Clears what killed writers of `path` left, and puts back a folder that was moved aside. Hold the lock first."""
    for old in path.parent.glob(f".{glob.escape(path.name)}.replaced-*"):
        if path.exists():
            remove(old)
        else:
            old.rename(path)
    remove_partials(path.parent, path.name)


def remove_partials(folder: Path, name: str = "") -> None:
    """Clear what killed writers of `name`, or of anything, left. Only for a caller that keeps other writers out."""
    for partial in folder.glob(f".{glob.escape(name)}.partial*" if name else ".*partial*"):
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def sole_writer(out: Path) -> Iterator[None]:
    """Keeps other commands from writing the file or folder `out`, with a lock beside it."""
    path = out.with_name(f".{out.name}.lock")
    lock = FileLock(path)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise RefusedError(f"Another command is writing {out}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise RefusedError(f"Cannot write to {out.parent}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file, and filelock does it there.
            path.unlink()
        lock.release()


def flush_all(path: Path) -> None:
    for each in (*path.rglob("*"), path):
        flush_to_disk(each)


def flush_to_disk(path: Path) -> None:
    """Call this before a rename publishes the file, so that a power cut cannot leave the name without the contents."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in _FOLDER_CANNOT_BE_FLUSHED:
            raise


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_file_digest(path: Path) -> str:
    """A large file is read once. Its digest is then remembered for as long as its size and times stay the same."""
    found = path.stat()
    if found.st_size < _MIN_BYTES_TO_CACHE_DIGEST:
        return file_digest(path)
    # A copy can keep a file's modification time, but not its change time.
    state = [str(path.resolve()), found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    entry = cache_folder() / "digests" / json_digest(state)
    with suppress(OSError):
        return entry.read_text()
    digest = file_digest(path)
    # A cache that cannot be written only costs time.
    with suppress(OSError), atomic_write(private_folder(entry.parent) / entry.name) as partial:
        partial.write_text(digest)
    return digest


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def private_folder(folder: Path) -> Path:
    """Makes the folder, or an existing one, readable by its owner alone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def make_private(path: Path) -> None:
    """Takes the group's and others' access away from a file, or from a folder and all that it holds."""
    for each in (path, *path.rglob("*")):
        each.chmod(each.stat().st_mode & 0o700)


def ensure_home() -> None:
    """Many containers run a user with no home and no name, and the libraries need both for their caches."""
    if os.name != "posix" or os.environ.get("HOME") or os.path.expanduser("~") != "~":  # noqa: PTH111 (that raises)
        return
    home = Path(tempfile.gettempdir(), f"tunefork-home-{os.getuid()}")
    with suppress(FileExistsError):
        home.mkdir(mode=0o700)
    # Another user could have made it, and caches hold code.
    is_own = not home.is_symlink() and home.stat().st_uid == os.getuid()
    os.environ["HOME"] = str(home) if is_own else tempfile.mkdtemp(prefix="tunefork-home-")
    os.environ.setdefault("USER", str(os.getuid()))


def cache_folder() -> Path:
    if chosen := os.environ.get("TUNEFORK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunefork"
