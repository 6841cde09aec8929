"""Files that a kill must not leave half written, and where the cache is."""

import ctypes
import errno
import glob
import hashlib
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
    for each in (*partial.rglob("*"), partial):
        flush_to_disk(each)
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
    """Clear what killed writers of `path` left, and put back a folder that one had moved aside. Keep others out."""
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


def flush_to_disk(path: Path) -> None:
    """So that a power cut cannot undo what a later rename vouches for."""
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
