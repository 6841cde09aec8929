"""What changes the weights once their gradients are known: tunefork's own AdamW, or a torch optimizer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tunefork._config import TrainSettings
from tunefork._config.functions import describe_failure, open_function
from tunefork._core.errors import PreparationError, RefusedError, RunFailedError
from tunefork._core.private_api import fused_adamw
from tunefork._devices import Capability, Device
from tunefork._distributed.ranks import local_part, strided_sample

ADAMW_OPTIONS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
_NOT_FOR_MUON = ("embed", "wte", "wpe", "lm_head", "score", "value_head", "token")

Weights = Mapping[str, nn.Parameter]


class UpdateRule(ABC):
    # Whether `step` can multiply the gradients as it reads them.
    scales_gradients = False

    @abstractmethod
    def step(self, lr: float, updates_done: int, grad_factor: float) -> None: ...

    def moments(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """The state that has the shape of this rank's part of a weight."""
        return iter(())

    def state(self) -> dict[str, Tensor]:
        """All other state, on the host. It is the same on every rank."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:  # noqa: B027 (moments are restored in place)
        """Take back what `state` gave."""


class AdamW(UpdateRule):
    """On this rank's part of each weight."""

    def __init__(self, weights: Weights, settings: TrainSettings, device: Device) -> None:
        self._weights, self._settings = weights, settings
        self.scales_gradients = not settings.plain and not device.lacks(Capability.FUSED_ADAMW)
        # Made now, so that memory runs out in a micro-batch, which can be done again, and not in an update.
        self._exp_avg = {name: torch.zeros_like(local_part(weight)) for name, weight in weights.items()}
        self._exp_avg_sq = {name: torch.zeros_like(mean) for name, mean in self._exp_avg.items()}

    def moments(self, name: str) -> Iterator[tuple[str, Tensor]]:
        yield "exp_avg", self._exp_avg[name]
        yield "exp_avg_sq", self._exp_avg_sq[name]

    def step(self, lr: float, updates_done: int, grad_factor: float) -> None:
        settings = self._settings
        own = {"beta1": settings.adam_beta1, "beta2": settings.adam_beta2, "eps": settings.adam_epsilon, "lr": lr}
        held = {name: weight for name, weight in self._weights.items() if self._exp_avg[name].numel()}
        for are_matrices in (True, False):
            if not (names := [name for name in held if (held[name].ndim > 1) == are_matrices]):
                continue
            # A weight that this batch did not reach has a zero gradient, as it would have under DDP.
            weights = [held[name] for name in names]
            gradients = [local_part(torch.zeros_like(each) if each.grad is None else each.grad) for each in weights]
            moments = [self._exp_avg[name] for name in names], [self._exp_avg_sq[name] for name in names]
            state = list(map(local_part, weights)), gradients, *moments
            options: dict[str, Any] = {**ADAMW_OPTIONS, **own, "weight_decay": settings.weight_decay * are_matrices}
            if self.scales_gradients:
                fused_adamw(state, updates_done + 1, grad_factor, **options)
            else:
                adamw(*state, [], list(torch.full((len(names),), float(updates_done)).unbind()), **options)


class TorchOptimizers(UpdateRule):
    """On whole weights. Each group's learning rate follows the schedule from the one that it was made with."""

    def __init__(self, optimizers: list[torch.optim.Optimizer], weights: Weights, name: str, peak_lr: float) -> None:
        self._optimizers, self._weights, self._name = optimizers, list(weights.values()), name
        self._shares = [[group["lr"] / (peak_lr or 1) for group in each.param_groups] for each in optimizers]

    def step(self, lr: float, updates_done: int, grad_factor: float) -> None:
        if updates_done == 1 and ":" in self._name:
            self.state()  # One that cannot be saved must not show only at the end of the run.
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        before = self._sample()
        try:
            for optimizer, shares in zip(self._optimizers, self._shares, strict=True):
                for group, share in zip(optimizer.param_groups, shares, strict=True):
                    group["lr"] = lr * share
                optimizer.step()
        except Exception as error:
            problem = describe_failure("optimizer", self._name, error)
            if torch.equal(before, self._sample()):
                raise PreparationError(problem) from error
            raise RunFailedError(f"{problem} It had changed some weights, so they were not saved.") from error

    def _sample(self) -> Tensor:
        return torch.cat([strided_sample(weight, 16) for weight in self._weights])

    def state(self) -> dict[str, Tensor]:
        """The tensors, and under `layout` the JSON that says where each belongs. Opening it runs no code."""
        tensors: dict[str, Tensor] = {}

        def described(value: Any) -> Any:
            if isinstance(value, Tensor):
                tensors[key := str(len(tensors))] = value.detach().to("cpu", copy=True)
                return {"tensor": key}
            if isinstance(value, Mapping):
                return {"dict": [[key, described(item)] for key, item in value.items()]}
            if isinstance(value, list | tuple):
                return {"tuple" if isinstance(value, tuple) else "list": list(map(described, value))}
            if not isinstance(value, bool | int | float | str | None):
                raise RunFailedError(f"The optimizer's state holds a {type(value).__name__}, which cannot be saved.")
            return value

        layout = json.dumps(described([each.state_dict() for each in self._optimizers]))
        return tensors | {"layout": torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        def rebuilt(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            ((kind, content),) = value.items()
            if kind == "dict":
                return {key: rebuilt(item) for key, item in content}
            return (
                state[content].clone()
                if kind == "tensor"
                else {"list": list, "tuple": tuple}[kind](map(rebuilt, content))
            )

        try:
            for optimizer, own in zip(
                self._optimizers, rebuilt(json.loads(state["layout"].numpy().tobytes())), strict=True
            ):
                optimizer.load_state_dict(own)
        except (KeyError, ValueError) as error:
            raise RefusedError(f"The checkpoint does not fit the optimizer {self._name}: {error}") from None


def refuse_absent_optimizer(settings: TrainSettings, device: Device, ranks: int) -> None:
    if settings.optimizer == "adamw8bit" and (reason := device.why_no_bitsandbytes()):
        raise RefusedError(f"--optimizer adamw8bit needs bitsandbytes on {device}: {reason}.")
    if settings.optimizer == "muon" and (reason := device.lacks(Capability.BF16)):
        raise RefusedError(f"--optimizer muon computes in bf16, which {device} cannot: {reason}.")
    if settings.optimizer == "muon" and ranks > 1:
        raise RefusedError(
            "--optimizer muon magnifies the rounding of the ranks' summed gradients, so the run would depend on their "
            "number. Use one device, or another optimizer."
        )
    if ":" in settings.optimizer:
        open_function(settings.optimizer, "optimizer")


def update_rule(weights: Weights, settings: TrainSettings, device: Device) -> UpdateRule:
    if settings.optimizer == "adamw":
        return AdamW(weights, settings, device)
    lr = settings.lr or 0.0
    if settings.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        optimizers = [_adamw_of(AdamW8bit, weights, settings)]
    elif settings.optimizer == "muon":
        # Muon is for a hidden layer's matrix. With this scaling it takes AdamW's learning rate.
        is_hidden = {
            name: each.ndim == 2 and not any(map(name.__contains__, _NOT_FOR_MUON)) for name, each in weights.items()
        }
        hidden, rest = ({name: weights[name] for name in weights if is_hidden[name] == kind} for kind in (True, False))
        options: dict[str, Any] = {"lr": lr, "weight_decay": settings.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
        optimizers = [torch.optim.Muon(list(hidden.values()), **options)] if hidden else []
        optimizers += [_adamw_of(torch.optim.AdamW, rest, settings)] if rest else []
    else:
        optimizers = [_own_optimizer(settings.optimizer, weights, lr)]
    return TorchOptimizers(optimizers, weights, settings.optimizer, lr)


def _adamw_of(kind: Callable[..., Any], weights: Weights, settings: TrainSettings) -> Any:
    groups = [
        {"params": own, "weight_decay": settings.weight_decay * are_matrices}
        for are_matrices in (True, False)
        if (own := [each for each in weights.values() if (each.ndim > 1) == are_matrices])
    ]
    return kind(groups, lr=settings.lr, betas=(settings.adam_beta1, settings.adam_beta2), eps=settings.adam_epsilon)


def _own_optimizer(name: str, weights: Weights, lr: float) -> torch.optim.Optimizer:
    make = open_function(name, "optimizer")
    try:
        optimizer = make(list(weights.values()), lr)
    except Exception as error:
        raise RefusedError(describe_failure("optimizer", name, error)) from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RefusedError(f"optimizer= must give a torch optimizer for (parameters, lr), and gave {optimizer!r:.80}.")
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise RefusedError("optimizer= gave an optimizer with no learning rate for the schedule to set. Pass it `lr`.")
    return optimizer
