"""Compiles the backend's C++ once for each version of its source and of torch."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent / "csrc"
_TORCH = Path(torch.__file__).parent


def built_library() -> Path:
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
    key = hashlib.sha256(repr((torch.__version__, torch.version.git_version, flags)).encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_sim"
    library = cache / f"{key.hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(flags, library)
    return library


def _compile(flags: list[str], library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # Others load the library without the lock, so it must appear whole.
    partial = library.with_suffix(".partial")
    # One translation unit, because torch's headers take most of the time.
    unit = "".join(f'#include "{source}"\n' for source in sorted(_SOURCES.glob("*.cpp")))
    paths = [f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
    command = [*compiler, *flags, *paths, "-x", "c++", "-", "-lc10", "-ltorch_cpu", "-o", str(partial)]
    try:
        done = subprocess.run(command, input=unit, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise RuntimeError(f"The simulator needs a C++20 compiler, and found no {compiler[0]}. Set CXX.") from error
    if done.returncode:
        raise RuntimeError(f"The simulator did not compile:\n{done.stderr}")
    partial.replace(library)
