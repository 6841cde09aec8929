"""EVA: a LoRA whose A starts as the principal components of each layer's inputs, and whose ranks follow them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any

import torch
from peft import EvaConfig, LoraConfig, get_eva_state_dict
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from tunefork._core.errors import RefusedError
from tunefork._core.private_api import forward_hooks
from tunefork._core.terminal import say, stderr
from tunefork._data import Dataset
from tunefork._models.adapters.lora import with_lora
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.moving import move_to
from tunefork._models.nf4 import quantise
from tunefork._models.structure import backbone_of, text_only_name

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


_SECONDS_BETWEEN_LINES = 10
# peft's own, for its randomised SVD.
_SVD_SEED = 42


@dataclass(frozen=True)
class Found:
    # For each layer, a row for each unit of its rank, which may be 0.
    components: dict[str, Tensor]
    batches: int
    unconverged: int


def find_components(model: Any, names: list[str], spec: ModelSpec) -> Found:
    """Every rank calls this, and gets rank 0's result."""
    settings, ranks = spec.settings, spec.ranks
    most = _highest_rank(model, names, spec)
    reader = Reader(model, spec)
    sources = reader.sources(names)
    if not ranks.is_first:
        while not isinstance(order := ranks.broadcast_object(None), Found):
            assert order is not None
            reader.read(*order, lambda name, rows: None)
        return order
    began = monotonic()
    with _showing_progress(settings.eva_batches, len(sources)) as show:
        found = _Search(reader, sources, most, spec, show).run()
    say(_account(found, monotonic() - began))
    return ranks.broadcast_object(found)


def _highest_rank(model: Any, names: list[str], spec: ModelSpec) -> int:
    """The number of components that are sought in each layer."""
    rank, tokens = spec.settings.rank, spec.data.counts.tokens
    layers = {name: model.get_submodule(name) for name in names}
    width, narrowest = min((each.nx if isinstance(each, Conv1D) else each.in_features, n) for n, each in layers.items())
    if rank > width:
        raise RefusedError(
            f"EVA cannot find {rank} components in the {width} inputs of {narrowest}. "
            "Lower --rank, or leave that layer out with --targets."
        )
    most = min(round(EvaConfig().rho * rank), width)
    if tokens < most:
        raise RefusedError(
            f"EVA seeks {most} components in each layer at --rank {rank}, and the data has only {tokens} tokens. "
            "Add data, lower --rank, or use --adapter lora."
        )
    return int(most)


class _StandIn(nn.Linear):
    """Stands in for a layer, so that peft sees the gathered rows on the host, and never the model or the device."""

    def __init__(self) -> None:
        super().__init__(1, 1)

    def forward(self, input: Tensor) -> Tensor:
        return input


class _Search:
    """peft calls `_feed` until every layer has converged. It keeps a hook on each stand-in that has not."""

    def __init__(
        self, reader: Reader, sources: dict[str, int], most: int, spec: ModelSpec, show: Callable[[int, int], None]
    ) -> None:
        self._reader, self._sources, self._most, self._show = reader, sources, most, show
        self._settings, self._ranks = spec.settings, spec.ranks
        self._batches = plain_batches(spec.data, self._settings.batch_size, most)
        self._stand_ins = {name: _StandIn() for name in sources}
        self._hooks: set[Any] = set()
        self._has_told_sources = False
        self._read = self._unconverged = 0

    def run(self) -> Found:
        rank = self._settings.rank
        found = get_eva_state_dict(
            nn.ModuleList(self._stand_ins.values()),
            [{}],
            LoraConfig(r=rank, init_lora_weights="eva", eva_config=EvaConfig(rho=self._most / rank)),
            forward_fn=lambda model, inputs: self._feed(),
            prepare_model_inputs_fn=None,
            prepare_layer_inputs_fn=None,
            gather_distributed_inputs=False,
            show_progress_bar=False,
        )
        components = {name: found[str(index)].float().contiguous() for index, name in enumerate(self._stand_ins)}
        return Found(components, self._read, self._unconverged)

    def _feed(self) -> None:
        if not self._has_told_sources:
            # peft's first pass only finds the layers that share an input, by hashing every value in Python.
            for name, stand_in in self._stand_ins.items():
                stand_in(torch.tensor([[self._sources[name]]]))
            self._has_told_sources = True
            return
        waiting = [name for name, stand_in in self._stand_ins.items() if forward_hooks(stand_in)]
        self._hooks.update(hook for name in waiting for hook in forward_hooks(self._stand_ins[name]))
        open_sources = {self._sources[name] for name in waiting}
        unconverged = sum(source in open_sources for source in self._sources.values())
        if self._read == self._settings.eva_batches:
            # peft has no bound, and returns only what is marked as converged.
            for hook in self._hooks:
                hook.converged.fill_(True)
            self._unconverged = unconverged
            return
        self._read += 1
        self._show(self._read, unconverged)
        order = self._ranks.broadcast_object((next(self._batches), waiting))
        self._reader.read(*order, self._decompose)

    def _decompose(self, name: str, rows: Tensor) -> None:
        stand_in = self._stand_ins[name]
        # peft would seed every device of the machine, also those of other ranks and jobs, for a draw on the host.
        for hook in forward_hooks(stand_in):
            hook.svd.lowrank_seed = None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(_SVD_SEED)
            stand_in(rows)


@contextmanager
def _showing_progress(batches: int, layers: int) -> Iterator[Callable[[int, int], None]]:
    columns = TextColumn("EVA"), BarColumn(bar_width=16), MofNCompleteColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False)
    task, next_line_at = bar.add_task("starting", total=batches), 0.0

    def show(batch: int, unconverged: int) -> None:
        nonlocal next_line_at
        description = f"{layers - unconverged} of {layers} layers have converged"
        bar.update(task, completed=batch, description=description)
        if not stderr.is_terminal and monotonic() >= next_line_at:
            say(f"EVA batch {batch}/{batches}  {description}")
            next_line_at = monotonic() + _SECONDS_BETWEEN_LINES

    if stderr.is_terminal:
        with bar:
            yield show
    else:
        yield show


def _account(found: Found, seconds: float) -> str:
    ranks = [len(rows) for rows in found.components.values()]
    outcome = (
        f"EVA stopped at --eva-batches {found.batches} after {seconds:.0f} s. {found.unconverged} of {len(ranks)} "
        "layers had not converged, and use the components found by then."
        if found.unconverged
        else f"EVA converged after {found.batches} batches, in {seconds:.0f} s."
    )
    return f"{outcome} Ranks go from {min(ranks)} to {max(ranks)}."


def with_eva(model: Any, config: LoraConfig, spec: ModelSpec) -> Any:
    device, seed, notes = spec.device, spec.settings.seed, spec.notes
    if spec.empty:
        return with_lora(model, config, device, seed)
    if spec.has_checkpoint:
        # The checkpoint brings A. A reference needs none of the first A, since its B is zero.
        noted = {text_only_name(name): rank for name, rank in notes["ranks"].items()}
        ranks = {
            name: noted[text_only_name(name)] for name, _ in model.named_modules() if text_only_name(name) in noted
        }
        return with_lora(model, _with_ranks(config, ranks), device, seed)
    targets = set(config.target_modules or ())
    found = find_components(model, [name for name, _ in model.named_modules() if name in targets], spec)
    ranks = {name: len(rows) for name, rows in found.components.items()}
    notes.update(ranks=ranks, batches=found.batches, converged=not found.unconverged)
    adapted = with_lora(model, _with_ranks(config, ranks), device, seed)
    with torch.no_grad():
        for name, rows in found.components.items():
            if len(rows):
                model.get_submodule(name).lora_A[adapted.active_adapter].weight.copy_(rows)
    return adapted


def _with_ranks(config: LoraConfig, ranks: dict[str, int]) -> LoraConfig:
    """The patterns that `initialize_lora_eva_weights` would write.

    That function rounds A to the frozen weights' dtype, and shortens the targets to names that also match the
    layers of rank 0, which then come back without weights when the adapter is loaded.
    """
    changed = {name: rank for name, rank in ranks.items() if rank not in (0, config.r)}
    return replace(
        config,
        target_modules=[name for name, rank in ranks.items() if rank],
        rank_pattern=changed,
        alpha_pattern={name: config.lora_alpha * (rank / config.r) for name, rank in changed.items()},
    )
