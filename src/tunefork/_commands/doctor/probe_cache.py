"""Remembering the quick probes' results, so that only the first run on a device waits for them."""

import hashlib
import json
import platform
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import distributions
from pathlib import Path

import torch

from tunefork._commands.doctor.protocol import Result, Task
from tunefork._commands.doctor.tf32 import matmul_settings
from tunefork._core.files import atomic_write, cache_folder
from tunefork._core.terminal import warn
from tunefork._devices import Device, Precision
from tunefork._kernels.widths import Widths

# Not a skip: a busy device can seem to lack a capability.
_VERDICTS = ("passed", "failed")


class ProbeCache:
    """One file for each setup, written atomically, so that ranks and runs can share the folder."""

    def __init__(self, device: Device, precision: Precision, widths: Widths) -> None:
        self._setup = {
            "host": platform.node(),
            "type": device.type,
            "index": device.torch.index,
            "name": device.name,
            "driver": device.driver,
            "torch": str(torch.__version__),
            "libraries": [each.version for name in ("bitsandbytes", "triton") for each in distributions(name=name)],
            "precision": precision.name,
            "fp32 products": matmul_settings(),
            "widths": asdict(widths),
            "probes": _digest_of_probes(),
        }
        self.path = cache_folder() / "probes" / f"{_digest(json.dumps(self._setup).encode())}.json"

    def read(self) -> dict[Task, Result]:
        """A file that is absent or damaged holds nothing: the probes then run again."""
        try:
            results = [Result(**fields) for fields in json.loads(self.path.read_bytes())["results"]]
            return {result.task: result for result in results if result.status in _VERDICTS}
        except (OSError, ValueError, TypeError, KeyError):
            return {}

    def write(self, results: Iterable[Result]) -> None:
        kept = [asdict(result) for result in results if result.repeatable and result.status in _VERDICTS]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path) as partial:
                partial.write_text(json.dumps({"setup": self._setup, "results": kept}, indent=1))
        except OSError as error:
            warn(f"The probes will run again next time: {error}. Set TUNEFORK_CACHE to a folder that can be written.")


def _digest_of_probes() -> str:
    """Their source, with that of the device methods and the kernels which they call."""
    doctor, package = Path(__file__).parent, Path(__file__).parents[2]
    files = sorted([*doctor.rglob("*.py"), *package.glob("_devices/*.py"), *package.glob("_kernels/**/*.py")])
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
