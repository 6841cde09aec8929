"""A checkpoint's safetensors files: which rank writes which values, and finding any slice among them again."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunefork._models.saving import in_files

# Where `torch.distributed.checkpoint` notes, in a file's header, the place of each tensor in its whole.
_PLACES, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


class Piece(NamedTuple):
    """Some of a tensor's values, which begin at `offsets` in the whole."""

    name: str
    values: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, values: Tensor) -> "Piece":
        return cls(name, values, (0,) * values.ndim, tuple(values.shape))


def share_of(pieces: Sequence[Piece], replica: int, replicas: int) -> Iterator[Piece]:
    """Replicas hold the same pieces. With those laid end to end, each takes the rows that begin in its stretch."""
    total = sum(piece.values.nbytes for piece in pieces)
    begin, end = total * replica // replicas, total * (replica + 1) // replicas
    for piece in (each for each in pieces if each.values.numel()):
        values, offsets = piece.values, piece.offsets
        rows = len(values) if values.ndim else 1
        first, last = (min(max(-(-edge * rows // values.nbytes), 0), rows) for edge in (begin, end))
        if last - first == rows:
            yield piece
        elif first < last:
            yield piece._replace(values=values[first:last], offsets=(offsets[0] + first, *offsets[1:]))
        begin, end = begin - values.nbytes, end - values.nbytes


def write_whole(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_size: int) -> Iterator[Path]:
    """For one writer. It holds one file's tensors at a time, and gives each file once it is written."""
    for number, batch in enumerate(in_files(tensors, file_size), 1):
        save_file(batch, path := folder / f"tensors-{number}.safetensors")
        yield path


def write_shards(pieces: list[Piece], folder: Path, file_size: int, rank: int) -> Iterator[Path]:
    """For one of several writers. It empties `pieces` as it goes, which frees a copy that was made for it."""
    # Late: a build without torch.distributed lacks these.
    from torch.distributed.checkpoint import DefaultSavePlanner, HuggingFaceStorageWriter, SavePlan
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    def item(piece: Piece) -> WriteItem:
        chunk = ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)
        data = TensorWriteData(chunk, TensorProperties(piece.values.dtype), torch.Size(piece.whole_shape))
        return WriteItem(MetadataIndex(piece.name), WriteItemType.SHARD, tensor_data=data)

    def write(batch: Sequence[Piece]) -> Path:
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({piece.name: piece.values.cpu().contiguous() for piece in batch})
        # A plan's place in the list names its files. The others' stay empty, since `share_of` divides the work.
        plan = writer.prepare_global_plan([*[SavePlan([])] * rank, SavePlan(list(map(item, batch)))])[rank]
        return folder / writer.write_data(plan, planner).wait()[0].storage_data.relative_path

    numbers = _file_numbers(pieces, file_size)
    writer = HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    # Otherwise it opens a stream, which in a new thread is on the host's first device.
    writer.per_thread_copy_ahead = 0
    for count in Counter(numbers.values()).values():
        path = write(pieces[:count])
        del pieces[:count]
        yield path


def _file_numbers(pieces: Iterable[Piece], file_size: int) -> dict[str, int]:
    numbers, number, size = {}, 1, 0
    for piece in pieces:
        if size and size + piece.values.nbytes > file_size:
            number, size = number + 1, 0
        numbers[piece.name], size = number, size + piece.values.nbytes
    return numbers


class _Stored(NamedTuple):
    path: Path
    offsets: Sequence[int]
    shape: Sequence[int]


class StoredTensors:
    """Reads the given files only. torch's reader takes whatever a folder holds, and does not notice a missing shard."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._pieces: dict[str, list[_Stored]] = defaultdict(list)
        for path in paths:
            with safe_open(path, "pt") as file:
                places = json.loads((file.metadata() or {}).get(_PLACES, "{}"))
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    shape = file.get_slice(name).get_shape()
                    offsets = places[name][_OFFSETS] if places else [0] * len(shape)
                    self._pieces[name].append(_Stored(path, offsets, shape))

    def shape(self, name: str) -> tuple[int, ...]:
        ends = (map(sum, zip(each.offsets, each.shape, strict=True)) for each in self._pieces[name])
        return tuple(map(max, zip(*ends, strict=True)))

    def read(self, name: str, slices: Sequence[slice]) -> Tensor:
        """Raises `ValueError` unless the files hold each of the values."""
        result, found = torch.empty([each.stop - each.start for each in slices], device="meta"), 0
        for path, offsets, shape in self._pieces[name]:
            common = [
                (max(wanted.start, offset), min(wanted.stop, offset + size))
                for wanted, offset, size in zip(slices, offsets, shape, strict=True)
            ]
            if all(shape) and any(begin >= end for begin, end in common):
                continue
            inside, place = (
                tuple(slice(begin - origin, end - origin) for (begin, end), origin in zip(common, origins, strict=True))
                for origins in (offsets, [each.start for each in slices])
            )
            with safe_open(path, "pt") as file:
                values = file.get_slice(name)[inside] if shape and all(shape) else file.get_tensor(name)
                if result.is_meta:
                    result = values.new_empty(result.shape)
                result[place] = values
            found += values.numel()
        if found != result.numel():
            raise ValueError(f"its files hold {found} of {result.numel()} values of {name}")
        return torch.empty(result.shape) if result.is_meta else result
