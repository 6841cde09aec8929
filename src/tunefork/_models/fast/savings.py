"""Trading time for memory in a pass: recomputed layers, tiles of tokens, and layer inputs that wait on the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunefork._models.structure import is_experts, outermost_experts

# With so many, attention sets a layer's peak. More would only add roundings to the sum of a weight's gradient.
_MOST_TILES = 8
# A smaller tile leaves the device idle, and saves nothing worth having.
_FEWEST_TOKENS = 128


class Savings(NamedTuple):
    """Named as their settings are, and in the order in which a run turns to them."""

    recompute: bool = False
    tile_mlps: bool = False
    # Of the layers that are recomputed.
    offload_activations: bool = False


def recomputed(forward: Callable[..., Any], *arguments: Any) -> Any:
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False)


class Tiles:
    """Runs a function that treats every token alone on a part of the tokens at a time, in both passes."""

    def __init__(self) -> None:
        self.is_on = False

    def __call__(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The first argument is (tokens, size) or (batch, tokens, size). The results have their tokens where it has."""
        if not self.is_on:
            return forward(*arguments, **keywords)
        given = [*arguments, *keywords.values()]
        tokens = given[0].shape[-2] if given[0].ndim in (2, 3) else 0
        if (count := min(_MOST_TILES, tokens // _FEWEST_TOKENS)) < 2:
            return forward(*arguments, **keywords)
        # One split, since a slice for each tile would cost a full-sized gradient for each.
        sizes = [(tokens + index) // count for index in range(count)]
        parts = [each.split(sizes, -2) if _has_tokens(each, tokens) else [each] * count for each in given]
        run = partial(self._run, forward, list(keywords))
        results = [
            recomputed(run, *tile) if torch.is_grad_enabled() else run(*tile) for tile in zip(*parts, strict=True)
        ]
        join = partial(torch.cat, dim=given[0].ndim - 2)
        return join(results) if isinstance(results[0], Tensor) else tuple(map(join, zip(*results, strict=True)))

    def _run(self, forward: Callable[..., Any], names: Sequence[str], *tile: Any) -> Any:
        values = [each.contiguous() if isinstance(each, Tensor) else each for each in tile]
        unnamed = len(values) - len(names)
        # The blocks inside this one are not cut again.
        was_on, self.is_on = self.is_on, False
        try:
            return forward(*values[:unnamed], **dict(zip(names, values[unnamed:], strict=True)))
        finally:
            self.is_on = was_on


def _has_tokens(argument: Any, tokens: int) -> bool:
    return isinstance(argument, Tensor) and argument.ndim > 1 and argument.shape[-2] == tokens


def tiled_blocks(backbone: nn.Module, layers: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The dense MLPs, the experts and the norms of the hidden states. Remote code could mix tokens in any of them.

    A router is left whole, since its logits are recorded, and so is the exchange of tokens between ranks.
    """
    for outer, experts in outermost_experts(backbone):
        if hasattr(experts, "has_gate"):  # These are given their tokens by index.
            yield outer
    for module in (each for layer in layers for each in layer.modules()):
        if _is_known(module, "MLP") and not any(map(is_experts, module.modules())):
            yield module
    yield from (each for owner in (backbone, *layers) for each in owner.children() if _is_known(each, "RMSNorm"))


def _is_known(module: nn.Module, kind: str) -> bool:
    return type(module).__name__.endswith(kind) and type(module).__module__.startswith("transformers.models.")


# An operator of its own, so that a trace on fake tensors, which are all on one device, can tell the host's bytes.
_LIBRARY = torch.library.Library("tunefork", "FRAGMENT")
_LIBRARY.define("to_host(Tensor tensor) -> Tensor")
_LIBRARY.impl("to_host", lambda tensor: tensor.to("cpu", copy=True), "CompositeExplicitAutograd")
torch.library.register_fake("tunefork::to_host", lambda tensor: torch.empty_like(tensor, device="cpu"), lib=_LIBRARY)
TO_HOST = torch.ops.tunefork.to_host.default


def waiting_on_host(hidden: Tensor) -> AbstractContextManager[None]:
    """Around a layer that is recomputed, which keeps only its arguments. Those that all layers share stay."""
    shape, device = hidden.shape, hidden.device

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        return (TO_HOST(tensor.detach()), True) if tensor.shape == shape else (tensor.detach(), False)

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        return packed[0].to(device, copy=True) if packed[1] else packed[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
