"""Remembering what the checks found, so that only the first run of a kind waits for them."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

import torch

from tunefork._checks.supervisor import Result, Task
from tunefork._core.files import atomic_write, cache_folder, file_digest, json_digest
from tunefork._core.terminal import warn
from tunefork._devices import Device, Precision
from tunefork._devices.precision import matmul_settings
from tunefork._distributed.ranks import ALONE, Ranks
from tunefork._kernels.candidates import Widths

T = TypeVar("T")

# The prefix of the verdict of a check that raised. The cause may be temporary, so that verdict is not cached.
FAILS_HERE = "it fails on this model and device"
# A skipped probe is not remembered, since a busy device can seem to lack a capability.
_VERDICTS = ("passed", "failed")
# Those whose code a forward pass may run.
_LIBRARIES = (
    "transformers",
    "peft",
    "bitsandbytes",
    "triton",
    "kernels",
    "flash_attn_3",
    "fla-core",
    "causal-conv1d",
    "mamba-ssm",
)


class CheckCache:
    """The results of the checks of one model on one set of devices. Rank 0 reads and writes them for all ranks."""

    def __init__(self, setup: object | None, ranks: Ranks = ALONE) -> None:
        """`setup` is JSON that holds all that a result may depend on. With None, nothing is remembered."""
        self._ranks = ranks
        self._path = None if setup is None else cache_folder() / "plans" / f"{json_digest(setup)[:32]}.json"
        self._results: dict[str, Any] = ranks.broadcast_object(self._read())

    def verdict(self, question: object, check: Callable[[], T]) -> T:
        """All ranks call it. `check` runs only if its result is not known, and must give the same JSON on all."""
        # Rank 0's, so that all ranks agree on whether the check runs.
        key = self._ranks.broadcast_object(json.dumps(question, default=str))
        if key in self._results:
            return self._results[key]
        result = check()
        if not str(result).startswith(FAILS_HERE):
            self._results[key] = result
            self._write()
        return result

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):  # The checks then run again.
            return dict(json.loads(self._path.read_bytes())) if self._path else {}
        return {}

    def _write(self) -> None:
        if self._path:
            with suppress(OSError):  # A cache that cannot be written only costs time.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(self._path) as partial:
                    partial.write_text(json.dumps(self._results, indent=1))


class ProbeCache:
    """One file for each setup, written atomically, so that ranks and runs can share the folder."""

    def __init__(self, device: Device, precision: Precision, widths: Widths) -> None:
        self._setup = describe_setup(device, precision) | {"widths": asdict(widths)}
        self.path = cache_folder() / "probes" / f"{json_digest(self._setup)[:16]}.json"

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


def describe_setup(device: Device, precision: Precision) -> dict[str, Any]:
    """The hardware and the software that a result holds for."""
    return {
        "type": device.type,
        "index": device.torch.index,
        "name": device.name,
        "driver": device.driver,
        "torch": str(torch.__version__),
        "libraries": _library_versions(),
        "precision": precision.name,
        "fp32 products": matmul_settings(),
        "tunefork": _digest_of_source(),
    }


@cache
def _library_versions() -> dict[str, str]:
    return {name: each.version for name in _LIBRARIES for each in distributions(name=name)}


@cache
def _digest_of_source() -> str:
    """A version number would miss the edits to a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*"))
    return json_digest([file_digest(file) for file in files if file.suffix in (".py", ".cpp", ".h")])
