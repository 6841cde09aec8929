"""Checkpoints on disk: safetensors and JSON only, each whole or absent."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.files import atomic_write, file_digest, partial_beside, remove_partials
from tunefork._core.terminal import warn
from tunefork._models.saving import in_files
from tunefork._models.structure import text_only_name
from tunefork._runs.folder import FORMAT

_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    def read(self, name: str) -> Tensor:
        if name not in self.state["tensors"] and text_only_name(name) in self.state["tensors"]:
            name = text_only_name(name)  # The first release trained some multimodal models in that class.
        if name not in self.state["tensors"]:
            raise RefusedError(f"{self.folder} has no {name}. Resume with the library versions that run.json names.")
        with safe_open(self.folder / self.state["tensors"][name], "pt") as file:
            return file.get_tensor(name)


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, step: int, tensors: Iterable[tuple[str, Tensor]], state: Mapping[str, Any], file_size: int) -> None:
        """Rank 0 holds one file's tensors at a time."""
        try:
            remove_partials(self._folder)
            with atomic_write(self._folder / f"step-{step}") as partial:
                partial.mkdir(parents=True)
                places: dict[str, str] = {}
                digests = {}
                for number, batch in enumerate(in_files(tensors, file_size), 1):
                    path = partial / f"tensors-{number}.safetensors"
                    save_file(batch, path)
                    places |= dict.fromkeys(batch, path.name)
                    digests[path.name] = file_digest(path)
                state = {"format": FORMAT, "step": step, **state, "tensors": places, "sha256": digests}
                (partial / _STATE).write_text(json.dumps({**state, "checksum": _checksum(state)}, indent=1) + "\n")
        except (OSError, SafetensorError) as error:
            raise RunFailedError(
                f"Cannot write the checkpoint of step {step}: {first_line(error)}. Earlier ones are untouched."
            ) from None

    def prune(self, keep_last: int, best_step: int | None) -> None:
        for step, folder in self._by_step()[keep_last:]:
            if step != best_step:
                # Moved first, so that a kill leaves no half of a checkpoint under its name.
                with partial_beside(folder) as doomed:
                    folder.rename(doomed)

    def take_over(self, other: Path) -> None:
        """Moves the checkpoints of another folder here."""
        for folder in other.glob("step-*"):
            self._folder.mkdir(exist_ok=True)
            if not (self._folder / folder.name).exists():
                folder.rename(self._folder / folder.name)
        shutil.rmtree(other, ignore_errors=True)

    def latest(self) -> Checkpoint | None:
        """The last one that is whole. Later ones are set aside, so that they crowd out no sound one."""
        for _, folder in self._by_step():
            try:
                return verified(folder)
            except (FileNotFoundError, ValueError) as error:
                damaged = folder.with_name(f"damaged-{folder.name}")
                warn(f"{folder} is damaged ({first_line(error)}). It is now {damaged.name}; falling back to before it.")
                shutil.rmtree(damaged, ignore_errors=True)
                folder.rename(damaged)
            except OSError as error:
                # That may be the disk's passing trouble, and no reason to give up the steps.
                raise RefusedError(f"Cannot read {folder}: {error.strerror}. Mend that, or move it away.") from None
        return None

    def _by_step(self) -> list[tuple[int, Path]]:
        """Latest first."""
        matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in self._folder.glob("step-*"))
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def verified(folder: Path) -> Checkpoint:
    state = json.loads((folder / _STATE).read_bytes())
    if not isinstance(state, dict) or state.pop("checksum", None) != _checksum(state):
        raise ValueError(f"{_STATE} has changed")
    if state["format"] > FORMAT:
        raise RefusedError(f"{folder} has format {state['format']}, from a later tunefork. Upgrade to resume it.")
    for name, digest in state["sha256"].items():
        if file_digest(folder / name) != digest:
            raise ValueError(f"{name} has changed")
    return Checkpoint(folder, state)


def _checksum(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
