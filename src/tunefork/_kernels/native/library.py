"""Building the C++ kernels once, into the cache, and loading them."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path

import torch

from tunefork._core.files import atomic_write, cache_folder, file_digest, json_digest
from tunefork._devices.cpu import cpp_compiler, vector_instructions

_SOURCES = Path(__file__).parent
# With OpenMP the kernels run in torch's own pool of threads, since both load libgomp.so.1.
_FLAGS = ("-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fno-strict-aliasing", "-ffp-contract=fast")
# All that a CPU without bf16 instructions can run.
_WITHOUT_BF16 = ("fp32.cpp", "paged.cpp", "pointwise.cpp")
SUFFIXES = {torch.bfloat16: "bf16", torch.float32: "fp32"}

_failures: dict[tuple[tuple[str, ...], Path], str] = {}


@cache
def library() -> ctypes.CDLL:
    """Raises `RuntimeError` where the kernels cannot be built."""
    instructions, every_source = vector_instructions(), sorted(_SOURCES.glob("*.cpp"))
    sources = [each for each in every_source if "avx512bf16" in instructions or each.name in _WITHOUT_BF16]
    flags = [*_FLAGS, *(f"-m{each}" for each in instructions)]
    digest = json_digest([flags, *map(file_digest, [*every_source, *sorted(_SOURCES.glob("*.h"))])])
    path = cache_folder() / "kernels" / f"{digest[:32]}.so"
    try:
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            if failure := _build((cpp_compiler(), *flags, *map(str, sources)), path):
                raise RuntimeError(failure)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise RuntimeError(f"the native kernels cannot be kept in {path.parent}: {error}") from error


def _build(command: tuple[str, ...], path: Path) -> str | None:
    """Gives why it failed. Each operator asks in turn, and a compiler can take seconds to fail."""
    if (command, path) not in _failures:
        try:
            with atomic_write(path) as partial:
                subprocess.run([*command, "-o", partial], check=True, capture_output=True, text=True, errors="replace")
        except subprocess.CalledProcessError as error:
            _failures[command, path] = f"{command[0]} cannot build the native kernels: {error.stderr.strip()}"
    return _failures.get((command, path))
