"""peft's search for components and ranks, on rank 0's host and with a bound."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch
from peft import EvaConfig, LoraConfig, get_eva_state_dict
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tunefork._core.errors import RefusedError
from tunefork._core.private_api import forward_hooks
from tunefork._core.terminal import say, stderr
from tunefork._models.adapters.eva.activations import Reader, plain_batches
from tunefork._models.adapters.spec import ModelSpec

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
