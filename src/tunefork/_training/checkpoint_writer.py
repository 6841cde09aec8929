"""Writing a checkpoint: each rank writes and hashes its share, in the background, and rank 0 commits the list."""

import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property, partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from threading import Event, Thread
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from tunefork._core.errors import RunFailedError, first_line
from tunefork._core.files import file_digest, flush_to_disk, partial_beside
from tunefork._core.terminal import say, warn
from tunefork._devices import Cpu
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import Ranks
from tunefork._runs.folder import CHECKPOINTS, Run
from tunefork._training.checkpoint_files import Piece, share_of, write_shards, write_whole
from tunefork._training.checkpoints import CheckpointStore

T = TypeVar("T")

# A smaller checkpoint is written in a moment, so training waits for it.
SMALLEST_IN_BACKGROUND = 2**24
# torch's writer holds two more copies of the file that it is writing.
_LARGEST_SHARD = 2**29
_PATIENCE = timedelta(hours=2)
_SECONDS_TO_TIDY_UP = 2


@dataclass(frozen=True)
class Save:
    step: int
    under: str
    # As `Optimizer.tensors` gives them.
    tensors: Sequence[tuple[str, Tensor, Tensor]]
    # Rank 0 alone has these: host tensors, and what state.json is to say. Training must not change either.
    remembered: Mapping[str, Tensor]
    state: Mapping[str, Any]
    keep_last: int
    best_step: int | None


def share_a_folder(run: Run, ranks: Ranks) -> bool:
    """Whether every rank can write to the very folder that rank 0 has. A copy under the same path does not count."""
    if ranks.size == 1:
        return True
    with partial_beside(run.path / CHECKPOINTS) as probe:
        if ranks.is_first:
            with suppress(OSError):  # The save itself reports a full disk.
                probe.mkdir()
        name = ranks.broadcast_object(probe.name)
        return all(ranks.all_gather_object(os.access(run.path / name, os.W_OK)))


class CheckpointWriter:
    """One save at a time. Every rank calls `write`, `wait` and `close` alike, and a failure is raised on all."""

    def __init__(self, run: Run, parallel: Parallel) -> None:
        self._run, self._store = run, CheckpointStore(run)
        self._parallel, self._ranks = parallel, parallel.ranks
        self._thread: Thread | None = None
        self._failure: Exception | None = None
        self._is_abandoned = Event()
        # The threads' own group, since their collectives fall anywhere between those of training.
        self._group: Any = None
        self._said: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        """Each rank learns of it at another moment."""
        return self._failure is not None

    def write(self, save: Save, may_overlap: bool) -> None:
        """With `may_overlap`, this may return as soon as the values are copied."""
        self.wait()
        ranks, parallel = self._ranks, self._parallel
        if not share_a_folder(self._run, ranks):
            self._say_once(f"Not every host sees {self._run.path}, so rank 0 gathers and writes each checkpoint.")
            self._write(save, ranks, partial(self._gather, save))
            return
        pieces = [self._piece(*each) for each in save.tensors]
        size = sum(piece.values.element_size() * torch.Size(piece.whole_shape).numel() for piece in pieces)
        pieces = list(share_of(pieces, ranks.rank // (parallel.mesh.shards or 1), parallel.mesh.replicas))
        file_size = min(parallel.file_size, _LARGEST_SHARD) if ranks.size > 1 else parallel.file_size
        overlaps = may_overlap and size >= SMALLEST_IN_BACKGROUND and self._has_memory_for(pieces)
        if overlaps:
            pieces = self._on_all(save, ranks, partial(_copied, pieces))
        pieces += (Piece.whole(*each) for each in save.remembered.items())

        def write_own(folder: Path) -> Iterator[Path]:
            if ranks.size > 1:
                return write_shards(pieces, folder, file_size, ranks.rank)
            return write_whole(((piece.name, piece.values.cpu()) for piece in pieces), folder, file_size)

        if not overlaps:
            self._write(save, ranks, write_own)
            return
        if ranks.size > 1 and self._group is None:
            import_module("torch.distributed.checkpoint")  # Here, since imports in two threads can meet half-way.
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
        work = partial(self._write, save, replace(ranks, hosts=self._group), write_own)
        self._thread = Thread(target=self._in_background, args=[work], name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self._thread, failure, self._failure = None, self._failure, None
        if failure:
            raise failure

    def close(self, error: BaseException | None) -> None:
        """A run that fails still gets the checkpoint that was under way. A second Ctrl-C does not wait for it."""
        if isinstance(error, KeyboardInterrupt):
            self._is_abandoned.set()
            if self._thread:
                self._thread.join(_SECONDS_TO_TIDY_UP)
        elif error:
            try:
                self.wait()
            except Exception as failure:  # noqa: BLE001 (it must not hide the first error)
                warn(first_line(failure))
        else:
            self.wait()
            if self._group is not None:
                dist.destroy_process_group(self._group)

    def _in_background(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 (`wait` raises it)
            self._failure = error

    def _write(self, save: Save, ranks: Ranks, write_own: Callable[[Path], Iterable[Path]]) -> None:
        def begin() -> Path | None:
            return draft.enter_context(self._store.drafting(save.step, save.under)) if ranks.is_first else None

        def write() -> dict[str, str]:
            digests = {}
            for path in write_own(folder):
                flush_to_disk(path)
                digests[path.name] = file_digest(path)
                self._raise_if_abandoned()
            return digests

        def commit() -> None:
            if ranks.is_first:
                self._raise_if_abandoned()
                names = [*(name for name, *_ in save.tensors), *save.remembered]
                self._store.describe(folder, {"step": save.step, **save.state, "tensors": names, "sha256": digests})
                draft.close()
                self._store.prune(save.keep_last, save.best_step)

        with ExitStack() as draft:
            folder: Any = ranks.broadcast_object(self._on_all(save, ranks, begin))
            of_ranks = ranks.all_gather_object(self._on_all(save, ranks, write))
            digests = {name: digest for own in of_ranks for name, digest in own.items()}
            self._on_all(save, ranks, commit)

    def _on_all(self, save: Save, ranks: Ranks, work: Callable[[], T]) -> T:
        """If `work` fails on one rank, all raise."""
        result: Any = None
        cause = reason = None
        try:
            result = work()
        except Exception as error:  # noqa: BLE001 (the other ranks would wait for this one)
            cause, reason = error, first_line(error) + f" (rank {ranks.rank})" * (ranks.size > 1)
        if reason := ranks.any_reason(reason):
            message = f"Cannot write the checkpoint of step {save.step}: {reason}. Earlier ones are untouched."
            raise RunFailedError(message) from cause
        return result

    def _raise_if_abandoned(self) -> None:
        if self._is_abandoned.is_set():
            raise InterruptedError("the run has ended")

    def _gather(self, save: Save, folder: Path) -> list[Path]:
        tensors = ((name, self._parallel.full_tensor(weight, part)) for name, weight, part in save.tensors)
        if not self._ranks.is_first:
            deque(tensors, maxlen=0)  # Rank 0 needs this rank's shards.
            return []
        try:
            return list(write_whole(chain(tensors, save.remembered.items()), folder, self._parallel.file_size))
        except Exception:
            deque(tensors, maxlen=0)  # The others hear of the failure only after the last tensor.
            raise

    def _piece(self, name: str, weight: Tensor, part: Tensor) -> Piece:
        shape, slices = self._parallel.part_of(weight)
        return Piece(name, part, tuple(each.start for each in slices), shape)

    def _has_memory_for(self, pieces: Sequence[Piece]) -> bool:
        """Whether on each host the copies take at most half of the memory that the next steps will leave."""
        need = 2 * sum(piece.values.nbytes for piece in pieces)
        need += self._taken_by_a_step if any(piece.values.is_cpu for piece in pieces) else 0
        host, held = socket.gethostname(), psutil.Process().memory_info().rss
        here = [each for each in self._ranks.all_gather_object((host, need, held)) if each[0] == host]
        free = Cpu().free_memory(held_by_other_ranks=sum(each[2] for each in here) - held)
        if not (fits := all(self._ranks.all_gather_object(sum(each[1] for each in here) <= free))):
            self._say_once("The host has no memory to spare for a copy of the checkpoint, so training waits for it.")
        return fits

    @cached_property
    def _taken_by_a_step(self) -> int:
        """Host memory that is free only between steps. It is read once, before a copy has raised the peak."""
        return max(Cpu().peak_memory() - psutil.Process().memory_info().rss, 0)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)


def _copied(pieces: Sequence[Piece]) -> list[Piece]:
    return [each._replace(values=each.values.to("cpu", copy=True)) for each in pieces]
