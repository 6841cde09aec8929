"""Reading what the linear layers take in, on the device and over all ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tunefork._core.errors import RefusedError
from tunefork._data import Dataset
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.moving import move_to
from tunefork._models.quantization.quantize import quantise
from tunefork._models.structure import backbone_of

# Takes a layer's name and its inputs.
Listener = Callable[[str, Tensor], None]

_PROBE_TOKENS = 8


def plain_batches(data: Dataset, size: int, fewest_tokens: int) -> Iterator[range]:
    """Indices of `size` records at a time, in order and without end.

    peft skips a batch with fewer tokens than components, so such a batch is joined to its neighbour.
    """
    tokens = data.column("tokens")
    while True:
        start, left = 0, int(tokens.sum())
        for stop in range(size, len(data), size):
            taken = int(tokens[start:stop].sum())
            if min(taken, left - taken) >= fewest_tokens:
                yield range(start, stop)
                start, left = stop, left - taken
        yield range(start, len(data))


class Reader:
    """Every rank makes the same calls. The model that it is given stays on the host, as it was."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self._data, self._device, self._ranks = spec.data, spec.device, spec.ranks
        shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        self._on_device = deepcopy(model, shared).eval()
        if spec.settings.quantize == "nf4":
            # The device may have no room for more, and these are the activations that training will see.
            quantise(self._on_device, self._device)
        move_to(self._on_device, self._device)

    def sources(self, names: Sequence[str]) -> dict[str, int]:
        """A number for each layer that text reaches, which is the same for those that share an input."""
        inputs: dict[str, Tensor] = {}
        ids = self._sequences([0])[0][None, :_PROBE_TOKENS]
        self._run(ids, torch.ones_like(ids), names, inputs.__setitem__)
        numbers = {id(tensor): number for number, tensor in enumerate(inputs.values())}
        return {name: numbers[id(inputs[name])] for name in names if name in inputs}

    def read(self, batch: range, names: Sequence[str], listen: Listener) -> None:
        """One layer at a time, `listen` gets a row for each token of the whole batch, on the host."""
        rank, size = self._ranks.rank, self._ranks.size
        sequences = self._sequences(batch)
        # Padded as a whole, since long RoPE depends on the width.
        ids = pad_sequence(sequences, batch_first=True)
        mask = pad_sequence([torch.ones_like(each) for each in sequences], batch_first=True)
        start, stop = len(ids) * rank // size, len(ids) * (rank + 1) // size
        places = mask[start:stop].flatten().nonzero()[:, 0]
        # A rank without a share still makes a pass, to meet the others at each layer.
        share = slice(start, max(stop, start + 1))

        def gather(name: str, inputs: Tensor) -> None:
            rows = torch.cat(self._ranks.all_gather_object(inputs.cpu().flatten(0, -2)[places])).float()
            if not rows.isfinite().all():
                raise RefusedError(f"EVA found inputs of {name} that are not finite. Try --precision fp32.")
            listen(name, rows)

        self._run(ids[share], mask[share], names, gather)

    def _sequences(self, indices: Sequence[int]) -> list[Tensor]:
        return [torch.tensor(each.ids, dtype=torch.int64) for index in indices for each in self._data[index].sequences]

    def _run(self, ids: Tensor, mask: Tensor, names: Sequence[str], listen: Listener) -> None:
        def hook(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if arguments[0].shape[:-1] not in (ids.shape, (ids.numel(),)):
                raise RefusedError(
                    f"EVA needs one input for each token, which {name} does not get. Leave it out with --targets."
                )
            listen(name, arguments[0])

        with ExitStack() as hooks, torch.no_grad():
            for name in names:
                hooks.enter_context(self._on_device.get_submodule(name).register_forward_pre_hook(partial(hook, name)))
            device = self._device.torch
            backbone_of(self._on_device)(input_ids=ids.to(device), attention_mask=mask.to(device), use_cache=False)
