"""Checkpoints on disk: safetensors and JSON only, each whole or absent.

No random state is saved, because a step's records, noise and learning rate follow from the settings.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from tunefork._core.errors import RefusedError, first_line
from tunefork._core.files import file_digest, flush_to_disk, remove_partials
from tunefork._core.terminal import warn
from tunefork._distributed.parallel import Part
from tunefork._models.structure import text_only_name
from tunefork._runs import migration
from tunefork._runs.folder import CHECKPOINTS, FINAL_CHECKPOINT, METRICS, Run, checkpoints_of
from tunefork._runs.outputs import OutputFolder
from tunefork._training.checkpoint_files import StoredTensors

_STATE = "state.json"
_FILES_HASHED_AT_ONCE = 16


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    def read(self, name: str, part: Part | None = None) -> Tensor:
        """The whole tensor or a part of it, on the host, however the ranks that saved it had divided it."""
        if not (stored := self._stored_names.get(text_only_name(name))):
            raise RefusedError(f"{self.folder} has no {name}. Resume with the library versions that run.json names.")
        shape = self._tensors.shape(stored)
        if part and part.whole_shape != shape:
            raise RefusedError(
                f"{name} has the shape {shape} in {self.folder}, and {part.whole_shape} in the model. "
                "Resume with the library versions that run.json names."
            )
        try:
            return self._tensors.read(stored, part.slices if part else [slice(0, size) for size in shape])
        except ValueError as error:
            raise RefusedError(f"{self.folder} is damaged ({error}). Move it away.") from None

    @cached_property
    def _tensors(self) -> StoredTensors:
        return StoredTensors(self.folder / name for name in self.state["sha256"])

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """A multimodal model's text weights are the same whichever of transformers' classes holds them."""
        return {text_only_name(name): name for name in self.state["tensors"]}


class CheckpointStore:
    """A run's checkpoints. They are under `checkpoints/`, apart from a finished run's last."""

    def __init__(self, run: Run) -> None:
        self._run, self._output = run, OutputFolder(run.path, "run")

    @contextmanager
    def drafting(self, step: int, under: str) -> Iterator[Path]:
        """Gives an empty, hidden folder, which becomes the checkpoint if the block ends well."""
        remove_partials(self._run.path / under)
        with self._output.writing(f"{under}/step-{step}") as draft:
            draft.mkdir()
            yield draft

    def describe(self, draft: Path, state: Mapping[str, Any]) -> None:
        """Writes state.json, once every file that it lists is there."""
        for name in state["sha256"]:
            (draft / name).stat()
        flush_to_disk(self._run.path / METRICS)
        state = {"format": migration.FORMAT, **state}
        (draft / _STATE).write_text(json.dumps({**state, "checksum": _checksum(state)}, indent=1) + "\n")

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
    pool = ThreadPoolExecutor(_FILES_HASHED_AT_ONCE)
    try:
        found = pool.map(file_digest, [folder / name for name in state["sha256"]])
        for (name, digest), own in zip(state["sha256"].items(), found, strict=True):
            if own != digest:
                raise ValueError(f"{name} has changed")
    finally:
        pool.shutdown(cancel_futures=True)
    return Checkpoint(folder, state)


def _checksum(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
