"""Recording the logits of a mixture of experts' routers, for the loss that balances their load."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import getmodule
from typing import Any, NamedTuple

from torch import Tensor, nn

from tunefork._models.structure import backbone_of


class RouterCall(NamedTuple):
    """One call to the backbone."""

    # For each router: (rows, experts).
    logits: list[Tensor]
    # (rows,): how many tokens each row stands for: one for each sequence that shares it, and 0 for padding.
    weights: Tensor


class Routers:
    def __init__(self, model: Any) -> None:
        backbone = backbone_of(model)
        recorder = backbone.can_record_outputs.get("router_logits")
        kind, suffix = getattr(recorder, "target_class", None), getattr(recorder, "layer_name", None) or ""
        self.modules: list[nn.Module] = [
            module
            for name, module in backbone.named_modules()
            if kind and isinstance(module, kind) and name.endswith(suffix)
        ]
        # Some families, such as Llama 4, route in a way for which transformers has no such loss.
        self.have_loss = bool(self.modules) and hasattr(getmodule(backbone), "load_balancing_loss_func")
        self._index: int = getattr(recorder, "index", 0)
        self._pending: list[Tensor] = []
        # None while nothing is recorded.
        self.calls: list[RouterCall] | None = None

    @property
    def are_trained(self) -> bool:
        return any(weight.requires_grad for module in self.modules for weight in module.parameters())

    @contextmanager
    def recording(self) -> Iterator[list[RouterCall]]:
        """Leave the backward pass outside: gradient checkpointing runs the routers again there."""
        calls: list[RouterCall] = []
        self.calls = calls
        try:
            with ExitStack() as hooks:
                for module in self.modules:
                    hooks.enter_context(module.register_forward_hook(self._note))
                yield calls
        finally:
            self.calls, self._pending = None, []

    def take_logits(self) -> list[Tensor]:
        """Those since the last call."""
        logits, self._pending = self._pending, []
        return logits

    def _note(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        logits = output[self._index] if isinstance(output, tuple) else output
        self._pending.append(logits.reshape(-1, logits.shape[-1]))
