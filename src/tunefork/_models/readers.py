"""Reading a model for FSDP: the ranks that can see its files take the layers in turn, and each sends what it read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import nn

from tunefork._core.errors import RunFailedError
from tunefork._devices import Device
from tunefork._distributed.ranks import Ranks
from tunefork._models.location import digest_of_files
from tunefork._models.moving import replace_buffers, replace_weights
from tunefork._models.nf4 import nf4_weights
from tunefork._models.source import ModelSource


@dataclass(frozen=True)
class Readers:
    ranks: Ranks
    # Those that have rank 0's files, and first rank 0.
    members: Sequence[int]

    @classmethod
    def of(cls, source: ModelSource, ranks: Ranks) -> Self:
        """All ranks call it. Only rank 0 downloads, and a host with other files under the same names reads nothing."""
        fetched = source.weight_files() if ranks.is_first else []
        files = [path for path in fetched if not path.name.startswith("adapter_")]
        commit, stamps = ranks.broadcast_object((source.base_files.commit, _stamps(files)))
        if not ranks.is_first:
            at_hand = replace(source.base_files, is_offline=True)
            files = [path for name in stamps if (path := at_hand.file(name))]
        has_all = len(files) == len(stamps)
        is_same = has_all and (commit == source.base_files.commit if commit else _stamps(files) == stamps)
        # A copy has other times, so only its contents can tell.
        if any(ranks.all_gather_object(has_all and not is_same)):
            own = digest_of_files(files) if ranks.is_first or (has_all and not is_same) else None
            is_same |= ranks.broadcast_object(own) == own
        return cls(ranks, [rank for rank, reads in enumerate(ranks.all_gather_object(is_same)) if reads])

    @property
    def own_layers(self) -> slice:
        rank = self.ranks.rank
        return slice(self.members.index(rank), None, len(self.members)) if rank in self.members else slice(0)


def _stamps(files: Sequence[Path]) -> dict[str, tuple[int, int, int]]:
    found = {path.name: path.stat() for path in files}
    return {name: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found.items()}


class Delivery:
    """Puts each layer in turn, and last the root, on every rank's device.

    A layer's own weights come from its reader. All else comes from rank 0, so an adapter begins alike on any ranks.
    """

    def __init__(
        self, readers: Readers, layers: Sequence[nn.Module], finish: Callable[[nn.Module], None], device: Device
    ) -> None:
        """`finish` reads and quantises a module. What is another rank's to read it leaves on the meta device."""
        self._readers, self._layers, self._finish, self._device = readers, list(layers), finish, device
        self._arrived: set[nn.Module] = set()

    def deliver(self, module: nn.Module) -> list[nn.Module]:
        """Gives the modules inside it that had not arrived before."""
        members, reader = self._readers.members, 0
        if module in self._layers:
            number = self._layers.index(module)
            reader = members[number % len(members)]
            # A whole round before its first exchange, so that the readers work at the same time.
            for layer in self._layers[number : number + len(members)] if reader == 0 else ():
                self._finish(layer)
        else:
            self._finish(module)
        new = [each for each in module.modules() if each not in self._arrived]
        for packed in nf4_weights(module):
            if packed not in self._arrived:
                packed.make_shardable()
        self._arrived.update(new)
        self._receive(module, new, reader)
        return new

    def _receive(self, module: nn.Module, new: Sequence[nn.Module], reader: int) -> None:
        ranks, device = self._readers.ranks, self._device.torch
        # Buffers too: no state dict holds some of them, such as the rotary frequencies.
        tensors = list(dict.fromkeys(each for one in new for each in (*one.parameters(False), *one.buffers(False))))
        shapes, held = [each.shape for each in tensors], [None if each.is_meta else each.dtype for each in tensors]
        offers = ranks.all_gather_object((shapes, held) if ranks.rank in (0, reader) else ([], []))
        (first_shapes, of_first), (read_shapes, of_reader) = offers[0], offers[reader]
        if not shapes == first_shapes == read_shapes:
            raise RunFailedError("The model's files hold other weights than its config describes. Use --parallel ddp.")
        received = {}
        for tensor, first_dtype, read_dtype in zip(tensors, of_first, of_reader, strict=True):
            sender, dtype = (0, first_dtype) if first_dtype else (reader, read_dtype)
            assert dtype, "no rank has read this weight"
            is_own = ranks.rank == sender
            values = tensor.detach().to(device) if is_own else torch.empty(tensor.shape, dtype=dtype, device=device)
            received[tensor] = ranks.broadcast(values.contiguous(), sender)
        replace_weights(module, received.get)
        replace_buffers(module, received.get)
