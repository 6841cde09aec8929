"""Checkpoints on disk: safetensors and JSON only, each whole or absent.

No random state is saved, because a step's records, noise and learning rate follow from the settings.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunefork._core.errors import RefusedError, RunFailedError, first_line
from tunefork._core.files import file_digest, remove_partials
from tunefork._core.terminal import warn
from tunefork._models.saving import in_files
from tunefork._models.structure import text_only_name
from tunefork._runs import migration
from tunefork._runs.folder import CHECKPOINTS, FINAL_CHECKPOINT, Run, checkpoints_of
from tunefork._runs.outputs import OutputFolder

_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    def read(self, name: str) -> Tensor:
        if not (stored := self._stored_names.get(text_only_name(name))):
            raise RefusedError(f"{self.folder} has no {name}. Resume with the library versions that run.json names.")
        with safe_open(self.folder / self.state["tensors"][stored], "pt") as file:
            return file.get_tensor(stored)

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """A multimodal model's text weights are the same whichever of transformers' classes holds them."""
        return {text_only_name(name): name for name in self.state["tensors"]}


class CheckpointStore:
    """A run's checkpoints. They are under `checkpoints/`, apart from a finished run's last."""

    def __init__(self, run: Run) -> None:
        self._run, self._output = run, OutputFolder(run.path, "run")

    def save(
        self, step: int, tensors: Iterable[tuple[str, Tensor]], state: Mapping[str, Any], file_size: int, under: str
    ) -> None:
        """Rank 0 holds one file's tensors at a time."""
        try:
            remove_partials(self._run.path / under)
            with self._output.writing(f"{under}/step-{step}") as partial:
                partial.mkdir()
                places: dict[str, str] = {}
                digests = {}
                for number, batch in enumerate(in_files(tensors, file_size), 1):
                    path = partial / f"tensors-{number}.safetensors"
                    save_file(batch, path)
                    places |= dict.fromkeys(batch, path.name)
                    digests[path.name] = file_digest(path)
                state = {"format": migration.FORMAT, "step": step, **state, "tensors": places, "sha256": digests}
                (partial / _STATE).write_text(json.dumps({**state, "checksum": _checksum(state)}, indent=1) + "\n")
        except (OSError, SafetensorError) as error:
            raise RunFailedError(
                f"Cannot write the checkpoint of step {step}: {first_line(error)}. Earlier ones are untouched."
            ) from None

    def prune(self, keep_last: int, best_step: int | None) -> None:
        for step, folder in self._by_step()[keep_last:]:
            if step != best_step:
                self._output.remove(f"{CHECKPOINTS}/{folder.name}")

    def reopen(self) -> None:
        """When a finished run trains on, its last checkpoint becomes an ordinary one."""
        for folder in (self._run.path / FINAL_CHECKPOINT).glob("step-*"):
            if not (self._run.path / CHECKPOINTS / folder.name).exists():
                self._output.rename(f"{FINAL_CHECKPOINT}/{folder.name}", f"{CHECKPOINTS}/{folder.name}")
        self._output.remove(FINAL_CHECKPOINT)

    def latest(self) -> Checkpoint | None:
        """The last checkpoint that is whole. Damaged later ones are renamed, so that pruning does not count them."""
        for _, folder in self._by_step():
            try:
                return verified(folder)
            except (FileNotFoundError, ValueError) as error:
                damaged = f"damaged-{folder.name}"
                warn(f"{folder} is damaged ({first_line(error)}). It is now {damaged}; falling back to before it.")
                self._output.remove(f"{CHECKPOINTS}/{damaged}")
                self._output.rename(f"{CHECKPOINTS}/{folder.name}", f"{CHECKPOINTS}/{damaged}")
            except OSError as error:
                # The disk's trouble may pass, so this is no reason to give up the steps.
                raise RefusedError(f"Cannot read {folder}: {error.strerror}. Fix that, or move it away.") from None
        return None

    def _by_step(self) -> list[tuple[int, Path]]:
        """Latest first."""
        found = checkpoints_of(self._run).items()
        return [(step, path) for step, path in reversed(found) if path.parent.name == CHECKPOINTS]


def verified(folder: Path) -> Checkpoint:
    state = json.loads((folder / _STATE).read_bytes())
    if not isinstance(state, dict) or state.pop("checksum", None) != _checksum(state):
        raise ValueError(f"{_STATE} has changed")
    state = migration.upgrade_checkpoint(state, folder)
    for name, digest in state["sha256"].items():
        if file_digest(folder / name) != digest:
            raise ValueError(f"{name} has changed")
    return Checkpoint(folder, state)


def _checksum(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
